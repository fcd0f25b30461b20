//! Regular expressions, choices, GBNF and Lark.

use fastrand::Rng;
use tensorweld_text::{Grammar, ReplyParser, ReplyRules};

use crate::formats::QWEN;
use crate::models::{MODEL, admits, read};
use crate::support::assert_refused;
use crate::{FREE, chat};

fn under(grammar: &Grammar) -> ReplyRules<'_> {
    ReplyRules { grammar: Some(grammar), ..FREE }
}

#[track_caller]
fn assert_language(grammar: tensorweld_text::Result<Grammar>, inside: &[&str], outside: &[&str]) {
    let grammar = grammar.unwrap();
    for text in inside {
        assert!(admits(under(&grammar), text), "{text:?} is refused");
    }
    for text in outside {
        assert!(!admits(under(&grammar), text), "{text:?} is admitted");
    }
}

#[test]
fn a_regular_expression_yields_only_what_the_regex_crate_matches() {
    let mut random = Rng::with_seed(0);
    for pattern in [r"[0-9]{3}-(ab|aé){1,2}", r"^(?i:yes|no)\.?$", r"(a?)*b{2,}c", r"[α-ω]\p{Lu}"] {
        let grammar = Grammar::regex(pattern).unwrap();
        let reference = regex::Regex::new(&format!("^(?:{pattern})$")).unwrap();
        for uses_token_mask in [true, false] {
            let parser = ReplyParser::plain(&MODEL.tokenizer, under(&grammar)).unwrap();
            let answer = MODEL.sample_randomly(parser, uses_token_mask, 200, &mut random).unwrap().answer;
            assert!(reference.is_match(&answer), "{answer:?} under {pattern}");
        }
    }
    assert_language(Grammar::regex(r"\w+@\w+\.com"), &["a_1@b.com"], &["a@b.com ", "@b.com", "a@b.co"]);
}

#[test]
fn a_choice_is_one_of_its_texts() {
    assert_language(
        Grammar::choice(["no", "not so", "", "né", "no"]),
        &["no", "not so", "", "né"],
        &["n", "not", "non"],
    );
    let numbers = Grammar::choice((0..20_000).map(|number| number.to_string()));
    assert_language(numbers, &["0", "19999"], &["20000", "00"]);
}

#[test]
fn gbnf_is_read_as_llama_cpp_reads_it() {
    let source = r#"
        # A list of sums.
        root ::= (sum "\n"){1,2}
        sum  ::= term (
                   [-+] term )*
        term ::= [0-9]+ | "(" sum ")" | quoted-text |
        quoted-text ::= "\"" [^"\x00-\x1F]* "\u0022" .?
    "#;
    assert_language(Grammar::parse(source), &["1+(22-3)\n", "\"é\"!\n+\n"], &["1", "1\n2\n3\n", "(1\n", "\"\t\"\n"]);
}

#[test]
fn lark_is_read_with_its_terminals_imports_and_ignored_text() {
    let source = r#"
        ?start: "select"i columns ["limit" INT] -> query
        columns: columns "," NAME   // Left recursion.
            | NAME
        NAME: /[a-z]\/?/ ("0".."9")~0..2
        %import common.INT
        %import common.WS -> SPACE
        %ignore SPACE
    "#;
    assert_language(
        Grammar::parse(source),
        &["SELECT a1 ,b/,\nc limit 10 ", "selecta"],
        &["select", "select a 1", "select a123"],
    );
}

#[test]
fn a_grammar_holds_from_the_end_of_reasoning_and_a_call_may_take_its_place() {
    let grammar = Grammar::choice(["yes", "no"]).unwrap();
    let chat = chat().with_variable("opened", true);
    let read = |written: &str| read(QWEN, &chat, under(&grammar), written);
    assert_eq!(read("Maybe.</think>\n\nno").map(|reply| [reply.reasoning, reply.answer]).unwrap(), ["Maybe.", "no"]);
    assert_eq!(read("Maybe.</think>maybe"), None);
    assert_eq!(read("</think><tool_call><function=write_nothing></function></tool_call>").unwrap().calls.len(), 1);
}

#[test]
fn a_path_that_cannot_be_completed_is_never_entered() {
    let grammar = Grammar::parse("root ::= \"a\" endless | \"b\"\nendless ::= \"c\" endless").unwrap();
    let parser = ReplyParser::plain(&MODEL.tokenizer, under(&grammar)).unwrap();
    assert_eq!(b"ab".map(|byte| parser.allows(byte.into()).unwrap()), [false, true]);
}

#[test]
fn a_faulty_grammar_is_refused_with_its_cause() {
    for (source, cause) in [
        ("root ::= a", "there is no rule `a`"),
        ("a ::= \"x\"", "there is no rule `root`"),
        ("root ::= \"a\"\nb ::= (\"x\"", "line 2: `)` is missing"),
        ("root ::= a \"x\"\na ::= \"y\"? root", "can reach itself"),
        ("root ::= \"a\" root", "matches no text"),
        ("root ::= ((\"a\"{999}){999}){999}", "more than 400000 parts"),
        ("start: %json {}", "%json"),
        (&format!("root ::= {}", "(".repeat(100)), "more than 64 deep"),
    ] {
        assert_refused(Grammar::parse(source), cause);
    }
    assert_refused(Grammar::regex(r"(a)\1"), "backreferences");
    assert_refused(Grammar::regex(&"a?".repeat(25_000)), "limit is 8192");
    assert_refused(Grammar::choice([""; 0]), "matches no text");
}

#[test]
fn a_wildly_ambiguous_grammar_fails_its_own_reply() {
    let grammar = Grammar::parse("root ::= \"a\" root \"b\" | \"a\" root \"c\" | \"d\"").unwrap();
    let mut parser = ReplyParser::plain(&MODEL.tokenizer, under(&grammar)).unwrap();
    assert_refused((0..40).try_for_each(|_| parser.push(b'a'.into()).map(drop)), "too many ways");
}
