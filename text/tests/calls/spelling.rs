//! Spells values in the ways that a model may: with any order of keys, any escapes and any white space.

use fastrand::Rng;
use serde_json::Value;

/// Writes values in a call's syntax. Without a source of randomness, it writes them as templates do.
pub struct Speller(Option<Rng>);

impl Speller {
    pub fn plain() -> Self {
        Self(None)
    }

    pub fn random(random: &mut Rng) -> Self {
        Self(Some(random.fork()))
    }

    /// One of `choices`, which is mostly the first.
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        let index = self.0.as_mut().map_or(0, |random| if random.bool() { 0 } else { random.usize(..choices.len()) });
        choices[index].clone()
    }

    pub fn members<'v>(&mut self, object: &'v Value) -> Vec<(&'v String, &'v Value)> {
        let mut members = Vec::from_iter(object.as_object().unwrap());
        if let Some(random) = &mut self.0 {
            random.shuffle(&mut members);
        }
        members
    }

    pub fn json(&mut self, value: &Value) -> String {
        self.spell(value, Self::json_string, Self::json_string, ["true", "false", "null"])
    }

    pub fn python(&mut self, value: &Value) -> String {
        let string = |speller: &mut Self, text: &str| {
            let quote = speller.pick(&['"', '\'']);
            speller.quoted(text, quote)
        };
        self.spell(value, string, string, ["True", "False", "None"])
    }

    pub fn gemma(&mut self, value: &Value) -> String {
        let string = |_: &mut Self, text: &str| format!("<|\"|>{text}<|\"|>");
        let key = |speller: &mut Self, key: &str| speller.pick(&[key.to_owned(), format!("<|\"|>{key}<|\"|>")]);
        self.spell(value, key, string, ["true", "false", "null"])
    }

    fn spell(&mut self, value: &Value, key: SpellText, string: SpellText, constants: [&str; 3]) -> String {
        let entries = match value {
            Value::Bool(flag) => return constants[usize::from(!flag)].to_owned(),
            Value::Null => return constants[2].to_owned(),
            Value::Number(number) => return self.number(number),
            Value::String(text) => return string(self, text),
            Value::Array(items) => Vec::from_iter(items.iter().map(|item| (None, item))),
            Value::Object(_) => self.members(value).into_iter().map(|(key, value)| (Some(key), value)).collect(),
        };
        let mut text = String::new();
        for (name, value) in entries {
            text += if text.is_empty() { "" } else { "," };
            text += self.space();
            if let Some(name) = name {
                text += &(key(self, name) + self.space() + ":" + self.space());
            }
            text += &self.spell(value, key, string, constants);
            text += self.space();
        }
        if value.is_array() { format!("[{text}{}]", self.space()) } else { format!("{{{text}{}}}", self.space()) }
    }

    fn space(&mut self) -> &'static str {
        self.pick(&["", " ", "\n", "\r\n\t", "\n\n                                        "])
    }

    /// Spells a number. A small one may also get a point, or be written in scientific notation.
    fn number(&mut self, number: &serde_json::Number) -> String {
        match number.as_f64().filter(|value| value.abs() < 1e9) {
            Some(value) => {
                self.pick(&[number.to_string(), format!("{value:?}"), format!("{value:e}"), format!("{value:E}")])
            }
            None => number.to_string(),
        }
    }

    fn json_string(&mut self, text: &str) -> String {
        self.quoted(text, '"')
    }

    fn quoted(&mut self, text: &str, quote: char) -> String {
        let spellings = text.chars().map(|character| {
            let json = Value::from(character.to_string()).to_string();
            let plain = if character == quote { format!("\\{quote}") } else { json[1..json.len() - 1].to_owned() };
            let units = character.encode_utf16(&mut [0; 2]).to_vec();
            let lower = String::from_iter(units.iter().map(|unit| format!("\\u{unit:04x}")));
            let upper = String::from_iter(units.iter().map(|unit| format!("\\u{unit:04X}")));
            self.pick(&[plain.clone(), plain.replace('/', "\\/"), lower, upper])
        });
        format!("{quote}{}{quote}", String::from_iter(spellings))
    }
}

type SpellText = fn(&mut Speller, &str) -> String;
