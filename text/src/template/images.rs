//! Passes images through a template as text: each becomes its number between two marks. So any template can place them,
//! even in a tool's result, and may reorder messages.

use tensorweld_images::Image;

use crate::{Chat, Error, Message, Result, Tokenizer};

/// A conversation's images, in the order of its messages.
pub(super) struct ImagePlaceholders {
    images: Vec<Image>,
    /// A character that does not occur in the conversation.
    mark: char,
    /// The tokens that the model reads in an image's place.
    markers: String,
}

impl ImagePlaceholders {
    pub fn new(chat: &Chat, tokenizer: &Tokenizer, mark: char) -> Result<Self> {
        let images =
            Vec::from_iter(chat.messages.iter().flat_map(|message| &message.images).map(|(_, image)| image.clone()));
        let markers = if images.is_empty() { String::new() } else { tokenizer.image_text()? };
        Ok(Self { images, mark, markers })
    }

    /// A message's text, passed through `escape`, with a placeholder for each of its images. The images take the next
    /// of `numbers`.
    pub fn content(
        &self,
        message: &Message,
        numbers: &mut impl Iterator<Item = usize>,
        escape: impl Fn(&str) -> String,
    ) -> String {
        let mark = self.mark;
        let mut content = String::new();
        let mut copied = 0;
        for ((offset, _), number) in message.images.iter().zip(numbers) {
            let offset = message.content.floor_char_boundary(*offset).max(copied);
            content += &format!("{}{mark}{number}{mark}", escape(&message.content[copied..offset]));
            copied = offset;
        }
        content + &escape(&message.content[copied..])
    }

    /// Replaces each placeholder in a rendered text with the model's image tokens. It also returns those images, in
    /// their order there.
    pub fn resolve(&self, text: &str) -> Result<(String, Vec<Image>)> {
        let numbers = text.split(self.mark).skip(1).step_by(2);
        let shown =
            numbers.map(|number| self.images.get(number.parse::<usize>().ok()?).cloned()).collect::<Option<_>>();
        let shown = shown.ok_or_else(|| Error::Template("it cuts a message apart at an image".into()))?;
        Ok((Vec::from_iter(text.split(self.mark).step_by(2)).join(&self.markers), shown))
    }
}
