//! Image parts, as each API spells them. Only data within the request is read: the server fetches no address.

use data_url::{DataUrl, forgiving_base64};
use tensorweld_runtime::Image;

use crate::api_error::Result;
use crate::field::Field;
use crate::target::Target;

const NOT_FETCHED: &str = "this server fetches nothing; send the image itself, in base64";

pub fn is_image(part: &Field) -> bool {
    matches!(part.value["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

/// Decodes an image part. The media type that the request gives is ignored, since clients often get it wrong.
pub fn read(part: &Field, target: &Target) -> Result<Image> {
    if !target.model().sees_images() {
        return Err(part.invalid("this model cannot see images: it has no vision projector; name one with --mmproj"));
    }
    let source = part.get("source");
    let address = part.get("image_url");
    let (field, bytes) = if source.value["type"] == "base64" {
        let data = source.get("data");
        let bytes = forgiving_base64::decode_to_vec(data.required_text()?.as_bytes());
        (data, bytes)
    } else if !(part.get("file_id").is_absent() && source.get("file_id").is_absent()) {
        return Err(part.invalid(NOT_FETCHED));
    } else {
        let url = source.get("url").or(if address.value.is_object() { address.get("url") } else { address });
        let data = DataUrl::process(url.required_text()?)
            .map_err(|_| url.invalid(format!("{NOT_FETCHED}, as a data: URL")))?;
        let bytes = data.decode_to_vec().map(|(bytes, _)| bytes);
        (url, bytes)
    };
    let bytes = bytes.map_err(|why| field.invalid(format!("the image is not valid base64: {why}")))?;
    Image::from_bytes(bytes).map_err(|why| field.invalid(why))
}
