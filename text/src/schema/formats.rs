//! The values of `format` that are enforced, as regular expressions. Any other value only annotates.

/// The pattern of a format, after the RFC that JSON Schema names for it. Leap seconds and the year 0 are left out,
/// since common date libraries refuse them.
pub(super) fn pattern_of(format: &str) -> Option<String> {
    let body = match format {
        "date" => date(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{}[Tt]{TIME}", date()),
        "duration" => duration(),
        "email" => return Some(format!(r"^(?=[^@]{{1,64}}@){ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})*$")),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" => {
            format!("{HEX}{{8}}-{HEX}{{4}}-{}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}", &format[4..])
        }
        "uri" => format!("{SCHEME}:{}", after_scheme(true)),
        "uri-reference" => format!("{SCHEME}:{}|{}", after_scheme(true), after_scheme(false)),
        "json-pointer" => "(/([^~/]|~[01])*)*".to_owned(),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

/// The maximum number of characters in a string of this format.
pub(super) fn max_length_of(format: &str) -> usize {
    match format {
        "email" => 254,
        "hostname" => 253,
        _ => usize::MAX,
    }
}

const HEX: &str = "[0-9A-Fa-f]";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const ATOM: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";
const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
const SCHEME: &str = "[A-Za-z][A-Za-z0-9+.-]*";

fn date() -> String {
    let year = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])";
    let in_every_year = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    format!(r"({year}-{in_every_year}|(\d\d{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

fn duration() -> String {
    let time = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)";
    format!(r"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
}

fn ipv4() -> String {
    let octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    format!(r"({octet}\.){{3}}{octet}")
}

/// Eight groups, of which the last two may be an IPv4 address, and one run may be left out as `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let last = |count: usize| match count {
        0 => String::new(),
        1 => group.clone(),
        _ => format!("({group}:){{{}}}({group}:{group}|{})", count - 2, ipv4()),
    };
    let shortened = (0..8).map(|after| match 7 - after {
        0 => format!("::{}", last(after)),
        before => format!("(({group}:){{0,{}}}{group})?::{}", before - 1, last(after)),
    });
    format!("({}|{})", last(8), Vec::from_iter(shortened).join("|"))
}

/// The authority, path, query and fragment of a URI. In a reference without a scheme, the first segment has no colon.
fn after_scheme(has_scheme: bool) -> String {
    let character = |more: &str| format!(r"([\w.~!$&'()*+,;={more}-]|%{HEX}{HEX})");
    let authority = format!(r"({}*@)?({}*|\[[0-9A-Fa-f:.]+\])(:\d*)?", character(":"), character(""));
    let segments = format!("(/{}*)*", character(":@"));
    let first = character(if has_scheme { ":@" } else { "@" });
    let path = format!("(//{authority}{segments}|/({}+{segments})?|{first}+{segments})?", character(":@"));
    format!(r"{path}(\?{query}*)?(#{query}*)?", query = character(":@/?"))
}
