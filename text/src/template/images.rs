//! Images pass through a template as text: each one's number between two marks. So any template can place them, in a
//! tool's result too, and may reorder messages.

use tensorweld_images::Image;

use crate::{Chat, Error, Message, Result, Tokenizer};

/// A conversation's images, in the order of its messages.
pub(super) struct Gallery {
    images: Vec<Image>,
    /// A character that the conversation lacks.
    mark: char,
    /// What the model reads in an image's place.
    markers: String,
}

impl Gallery {
    pub fn new(chat: &Chat, tokenizer: &Tokenizer, mark: char) -> Result<Self> {
        let images = Vec::from_iter(chat.messages.iter().flat_map(|it| &it.images).map(|(_, image)| image.clone()));
        let markers = if images.is_empty() { String::new() } else { tokenizer.image_markers()?.concat() };
        Ok(Self { images, mark, markers })
    }

    /// A message's text, passed through `shield`, around its images. They take the next of `numbers`.
    pub fn content(
        &self,
        message: &Message,
        numbers: &mut impl Iterator<Item = usize>,
        shield: impl Fn(&str) -> String,
    ) -> String {
        let (mut content, mut done, mark) = (String::new(), 0, self.mark);
        for ((at, _), number) in message.images.iter().zip(numbers) {
            let at = message.content.floor_char_boundary(*at).max(done);
            content += &format!("{}{mark}{number}{mark}", shield(&message.content[done..at]));
            done = at;
        }
        content + &shield(&message.content[done..])
    }

    /// Rendered text with the model's markers for each image, and those images.
    pub fn resolve(&self, text: &str) -> Result<(String, Vec<Image>)> {
        let numbers = text.split(self.mark).skip(1).step_by(2);
        let shown =
            numbers.map(|number| self.images.get(number.parse::<usize>().ok()?).cloned()).collect::<Option<_>>();
        let shown = shown.ok_or_else(|| Error::Template("it cuts a message apart at an image".into()))?;
        Ok((Vec::from_iter(text.split(self.mark).step_by(2)).join(&self.markers), shown))
    }
}
