//! Reads a grammar in llama.cpp's GBNF or in Lark. The two differ in little more than how they spell a definition, a
//! comment and a set of characters.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::analysis::{left_recursive_rule, without_left_recursion};
use super::rule_of_regex;
use crate::grammar::{CharSet, Rule, sequence};
use crate::schema::parse_regex;

/// The maximum number of groups and repetitions around a part of a rule.
const MAX_NESTING: usize = 64;
/// The maximum size of all regular expressions in a grammar together. Each can expand into far more than its text.
const MAX_REGEX_BYTES: usize = 16 << 10;

/// The terminals that a Lark grammar can import from `common`.
const COMMON: [(&str, &str); 18] = [
    ("DIGIT", r"\d"),
    ("HEXDIGIT", r"[\da-fA-F]"),
    ("INT", r"\d+"),
    ("SIGNED_INT", r"[+-]?\d+"),
    ("DECIMAL", r"\d+\.\d*|\.\d+"),
    ("FLOAT", r"\d+[eE][+-]?\d+|(\d+\.\d*|\.\d+)([eE][+-]?\d+)?"),
    ("NUMBER", r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"),
    ("SIGNED_NUMBER", r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"),
    ("ESCAPED_STRING", r#""([^"\\\n]|\\.)*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", r"[a-zA-Z_]\w*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
];

/// The rule for what Lark's `%ignore` lets stand between two terminals. No grammar can spell its name.
const IGNORED: &str = "%ignore";

type Parsed<T> = Result<T, String>;

/// Parses a grammar into its rules, of which the start rule is the first.
pub(crate) fn parse(source: &str) -> Parsed<Vec<Rule>> {
    static GBNF_DEFINITION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^[ \t]*[\w-]+\s*::=").expect("it is valid"));
    let is_lark = !GBNF_DEFINITION.is_match(source);
    let rest = source.trim_start_matches('\u{feff}');
    let mut parser = Parser { rest, is_lark, ..Parser::default() };
    parser.index_of(if is_lark { "start" } else { "root" });
    let line = |parser: &Parser| 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
    parser.definitions().map_err(|cause| format!("line {}: {cause}", line(&parser)))?;
    parser.finish()
}

/// A recursive-descent parser for GBNF and Lark.
#[derive(Default)]
struct Parser<'a> {
    /// The source that has yet to be read.
    rest: &'a str,
    is_lark: bool,
    /// The index of each rule in `rules`, by its name.
    indices: BTreeMap<&'a str, usize>,
    /// The rules. One that has been used but not yet defined is `None`.
    rules: Vec<Option<Rule>>,
    /// The operands of Lark's `%ignore` directives.
    ignored: Vec<Rule>,
    /// Whether the definition is of one of Lark's terminals, inside which nothing is ignored.
    is_in_terminal: bool,
    regex_bytes: usize,
}

impl<'a> Parser<'a> {
    fn index_of(&mut self, name: &'a str) -> usize {
        *self.indices.entry(name).or_insert_with(|| {
            self.rules.push(None);
            self.rules.len() - 1
        })
    }

    fn define(&mut self, name: &'a str, rule: Rule) -> Parsed<()> {
        let index = self.index_of(name);
        self.rules[index].replace(rule).map_or(Ok(()), |_| Err(format!("the rule `{name}` is defined twice")))
    }

    fn finish(mut self) -> Parsed<Vec<Rule>> {
        if self.is_lark {
            let ignored = Rule::Choice(std::mem::take(&mut self.ignored)).many();
            self.define(IGNORED, ignored)?;
        }
        let name_of =
            |index: usize| self.indices.iter().find(|(_, known)| **known == index).map_or("", |(name, _)| name);
        let defined =
            |(index, rule): (usize, Option<Rule>)| rule.ok_or_else(|| format!("there is no rule `{}`", name_of(index)));
        let rules = self.rules.into_iter().enumerate().map(defined).collect::<Parsed<Vec<Rule>>>()?;
        match left_recursive_rule(&rules)? {
            Some(index) => {
                Err(format!("the rule `{}` can reach itself before any text, through other rules", name_of(index)))
            }
            None => Ok(rules),
        }
    }

    /// Skips white space and comments.
    fn skip(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') || (self.is_lark && self.rest.starts_with("//")) {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    /// Consumes `text` if it comes next, and returns whether it did.
    fn take(&mut self, text: &str) -> bool {
        self.skip();
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.take(text) { Ok(()) } else { Err(format!("`{text}` is missing")) }
    }

    /// Consumes the name or number that comes next, which may be empty.
    fn word(&mut self) -> &'a str {
        self.skip();
        let is_part = |character: char| {
            character.is_ascii_alphanumeric() || character == '_' || (character == '-' && !self.is_lark)
        };
        let (word, rest) =
            self.rest.split_at(self.rest.find(|character| !is_part(character)).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    /// Reads a definition up to its body, if one comes next.
    fn heading(&mut self) -> Option<&'a str> {
        // Lark's marks for the shape of a parse tree, and its priorities, change no text.
        let _ = self.is_lark && (self.take("?") || self.take("!"));
        let name = self.word();
        if self.is_lark && self.take(".") {
            self.word();
        }
        (!name.is_empty() && self.take(if self.is_lark { ":" } else { "::=" })).then_some(name)
    }

    fn is_at_heading(&mut self) -> bool {
        let start = self.rest;
        let is_heading = self.heading().is_some();
        self.rest = start;
        is_heading
    }

    fn definitions(&mut self) -> Parsed<()> {
        self.skip();
        while !self.rest.is_empty() {
            if self.is_lark && self.take("%") {
                self.directive()?;
            } else {
                let name = self.heading().ok_or("a rule's definition was expected")?;
                self.is_in_terminal = is_terminal(name);
                let index = self.index_of(name);
                let mut rule = without_left_recursion(index, self.alternatives(0)?);
                if self.is_lark && index == 0 {
                    rule = sequence![rule, Rule::Call(self.index_of(IGNORED))];
                }
                self.define(name, rule)?;
            }
            self.skip();
        }
        Ok(())
    }

    /// Reads what follows the `%` of a Lark directive.
    fn directive(&mut self) -> Parsed<()> {
        match self.word() {
            "ignore" => {
                self.is_in_terminal = true;
                let rule = self.choice(0)?;
                self.ignored.push(rule);
            }
            "import" if self.take("common") && self.take(".") => {
                let name = self.word();
                let (_, pattern) =
                    COMMON.iter().find(|(known, _)| *known == name).ok_or(format!("`common.{name}` is unknown"))?;
                let alias = if self.take("->") { self.word() } else { name };
                self.define(alias, rule_of_regex(&parse_regex(pattern)?)?)?;
            }
            other => return Err(format!("this use of `%{other}` is not supported")),
        }
        Ok(())
    }

    fn choice(&mut self, depth: usize) -> Parsed<Rule> {
        Ok(Rule::Choice(self.alternatives(depth)?.into_iter().map(Rule::Sequence).collect()))
    }

    /// Reads sequences of items that are separated by `|`, up to the end of a group or a definition.
    fn alternatives(&mut self, depth: usize) -> Parsed<Vec<Vec<Rule>>> {
        let mut alternatives = Vec::new();
        let mut items = Vec::new();
        loop {
            self.skip();
            if self.rest.is_empty() || self.rest.starts_with([')', ']', '%']) || self.is_at_heading() {
                alternatives.push(items);
                return Ok(alternatives);
            } else if self.take("|") {
                alternatives.push(std::mem::take(&mut items));
            } else if self.is_lark && self.take("->") {
                self.word();
            } else {
                items.push(self.repeated(depth)?);
            }
        }
    }

    /// An item with the operators that repeat it. They stand on its line, since in Lark a `?` may also begin a
    /// definition.
    fn repeated(&mut self, mut depth: usize) -> Parsed<Rule> {
        let mut rule = self.item(depth)?;
        while let Some(operator) =
            self.rest.trim_start_matches([' ', '\t']).chars().next().filter(|character| "*+?{~".contains(*character))
        {
            self.expect(&operator.to_string())?;
            let (min, max) = match operator {
                '*' => (0, None),
                '+' => (1, None),
                '?' => (0, Some(1)),
                '{' => self.counts(",").and_then(|counts| self.expect("}").map(|()| counts))?,
                _ => self.counts("..")?,
            };
            depth = deeper(depth)?;
            rule = rule.repeat(min, max);
        }
        Ok(rule)
    }

    /// Reads the minimum and the maximum of a counted repetition.
    fn counts(&mut self, separator: &str) -> Parsed<(u32, Option<u32>)> {
        let count = |word: &str| word.parse::<u32>().map_err(|_| format!("{word:?} is no count"));
        let min = count(self.word())?;
        let max = if self.take(separator) {
            Some(self.word()).filter(|word| !word.is_empty()).map(count).transpose()?
        } else {
            Some(min)
        };
        if max.is_some_and(|max| max < min) {
            Err("a repetition's bounds are the wrong way round".into())
        } else {
            Ok((min, max))
        }
    }

    fn item(&mut self, depth: usize) -> Parsed<Rule> {
        let terminal = if self.take("(") {
            return self.choice(deeper(depth)?).and_then(|rule| self.expect(")").map(|()| rule));
        } else if self.is_lark && self.take("[") {
            return self.choice(deeper(depth)?).and_then(|rule| self.expect("]").map(|()| rule.optional()));
        } else if self.take("[") {
            self.class()?
        } else if self.take("\"") {
            self.literal()?
        } else if self.is_lark && self.take("/") {
            self.regex()?
        } else if !self.is_lark && self.take(".") {
            CharSet::any().into()
        } else {
            match self.word() {
                "" => return Err(format!("{:?} was not expected", self.rest.chars().next().unwrap_or_default())),
                name if is_terminal(name) => Rule::Call(self.index_of(name)),
                name => return Ok(Rule::Call(self.index_of(name))),
            }
        };
        let may_follow_ignored = self.is_lark && !self.is_in_terminal;
        Ok(if may_follow_ignored { sequence![Rule::Call(self.index_of(IGNORED)), terminal] } else { terminal })
    }

    /// The next character of a literal or a class, or `None` at the `closing` one.
    fn character(&mut self, closing: char) -> Parsed<Option<char>> {
        let mut characters = self.rest.chars();
        let character = match characters.next().ok_or(format!("`{closing}` is missing"))? {
            '\\' => Some(match characters.next().ok_or("an escape is cut off")? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                letter @ ('x' | 'u' | 'U') => {
                    let length = match letter {
                        'x' => 2,
                        'u' => 4,
                        _ => 8,
                    };
                    let digits = String::from_iter(characters.by_ref().take(length));
                    let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                    code.ok_or(format!("`\\{letter}{digits}` is no character"))?
                }
                letter if letter.is_alphanumeric() => return Err(format!("the escape `\\{letter}` is unknown")),
                other => other,
            }),
            plain => Some(plain).filter(|&plain| plain != closing),
        };
        self.rest = characters.as_str();
        Ok(character)
    }

    /// Reads what follows a literal's opening quote. Lark adds ranges, as in `"a".."z"`, and a flag that ignores case.
    fn literal(&mut self) -> Parsed<Rule> {
        let text = std::iter::from_fn(|| self.character('"').transpose()).collect::<Parsed<String>>()?;
        if let Some(rest) = self.rest.strip_prefix("..\"").filter(|_| self.is_lark) {
            self.rest = rest;
            let range = text.chars().next().zip(self.character('"')?).ok_or("a range lacks one of its ends")?;
            return self.expect("\"").map(|()| CharSet::new([range], false).into());
        }
        let Some(rest) = self.rest.strip_prefix('i').filter(|_| self.is_lark) else { return Ok(text.as_str().into()) };
        self.rest = rest;
        let either_case = |character: char| {
            Rule::one_of(&String::from_iter([character.to_ascii_lowercase(), character.to_ascii_uppercase()]))
        };
        Ok(Rule::Sequence(text.chars().map(either_case).collect()))
    }

    /// Reads what follows the opening bracket of a character class in GBNF.
    fn class(&mut self) -> Parsed<Rule> {
        let is_negated = self.rest.strip_prefix('^').map(|rest| self.rest = rest).is_some();
        let mut ranges = Vec::new();
        while let Some(first) = self.character(']')? {
            let is_range = self
                .rest
                .strip_prefix('-')
                .filter(|rest| !rest.starts_with(']'))
                .map(|rest| self.rest = rest)
                .is_some();
            ranges.push((first, if is_range { self.character(']')?.unwrap_or(first) } else { first }));
        }
        Ok(CharSet::new(ranges, is_negated).into())
    }

    /// Reads what follows the opening slash of a regular expression in Lark.
    fn regex(&mut self) -> Parsed<Rule> {
        let mut is_escaped = false;
        let is_closing = |character: char| {
            let is_plain = !is_escaped;
            is_escaped = is_plain && character == '\\';
            is_plain && character == '/'
        };
        let (pattern, rest) = self.rest.split_once(is_closing).ok_or("`/` is missing")?;
        self.rest = rest.trim_start_matches(['i', 's', 'm', 'x']);
        self.regex_bytes += pattern.len();
        if self.regex_bytes > MAX_REGEX_BYTES {
            return Err(format!("its regular expressions have more than {MAX_REGEX_BYTES} bytes"));
        }
        rule_of_regex(&parse_regex(&format!("(?{}:{pattern})", &rest[..rest.len() - self.rest.len()]))?)
    }
}

/// In Lark, a terminal has a name in capitals.
fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

fn deeper(depth: usize) -> Parsed<usize> {
    if depth < MAX_NESTING { Ok(depth + 1) } else { Err(format!("a rule nests more than {MAX_NESTING} deep")) }
}
