//! Sets of numbers, and whether the beginning of a number's text can still lead into one. All arithmetic is decimal and
//! exact, so the bounds of `int64` and a `multipleOf` of 0.01 mean what they say.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use bigdecimal::{BigDecimal, One, Signed, ToPrimitive, Zero};

/// The maximum length of a number, which is enough to write any `f64` without an exponent.
const MAX_CHARACTERS: usize = 400;
const MAX_EXPONENT_DIGITS: usize = 3;
/// The maximum length of a canonical number, which is enough for any `u64` and for the digits of an `f64`.
const MAX_CANONICAL_CHARACTERS: usize = 24;

/// One end of an [`Interval`].
#[derive(Clone, Debug)]
pub(super) struct Bound {
    pub value: BigDecimal,
    pub is_exclusive: bool,
}

/// The numbers between two bounds, as a schema gives them.
#[derive(Clone, Debug, Default)]
pub(super) struct Interval {
    pub low: Option<Bound>,
    pub high: Option<Bound>,
}

impl Interval {
    pub fn point(value: BigDecimal) -> Self {
        let bound = Some(Bound { value, is_exclusive: false });
        Self { low: bound.clone(), high: bound }
    }

    /// The numbers that are in both, unless the two lie apart.
    pub fn and(&self, other: &Self) -> Option<Self> {
        let low = self.low.iter().chain(&other.low).max_by_key(|bound| (&bound.value, bound.is_exclusive));
        let high = self.high.iter().chain(&other.high).max_by_key(|bound| (Reverse(&bound.value), bound.is_exclusive));
        let is_empty = low.zip(high).is_some_and(|(low, high)| low.value > high.value);
        (!is_empty).then(|| Self { low: low.cloned(), high: high.cloned() })
    }
}

/// A JSON number as an exact decimal.
pub(super) fn decimal(number: &serde_json::Number) -> BigDecimal {
    number.to_string().parse().expect("a JSON number is a decimal")
}

/// The shortest decimal that reads back as `value`.
fn shortest_decimal(value: f64) -> BigDecimal {
    format!("{:e}", value.clamp(f64::MIN, f64::MAX)).parse().expect("it is finite")
}

/// The least common multiple of two positive decimals.
pub(super) fn common_multiple(first: &BigDecimal, second: &BigDecimal) -> BigDecimal {
    let mut divisor = first.clone();
    let mut remainder = second.clone();
    while !remainder.is_zero() {
        divisor = &divisor % &remainder;
        std::mem::swap(&mut divisor, &mut remainder);
    }
    (first / divisor * second).normalized()
}

/// The first multiple of `multiple_of` at or above `value`.
fn round_up(value: &BigDecimal, multiple_of: &BigDecimal) -> BigDecimal {
    let remainder = value % multiple_of;
    if remainder.is_positive() { value - remainder + multiple_of } else { value - remainder }
}

/// The lowest number that a lower bound admits. Without `multiple_of`, an exclusive bound moves to the next `f64`,
/// since a client would read anything nearer as the bound itself.
fn lowest(Bound { value, is_exclusive }: Bound, multiple_of: Option<&BigDecimal>) -> BigDecimal {
    match multiple_of {
        Some(multiple_of) if is_exclusive && (&value % multiple_of).is_zero() => value + multiple_of,
        Some(multiple_of) => round_up(&value, multiple_of),
        None if is_exclusive => shortest_decimal(value.to_f64().unwrap_or(f64::MAX).next_up()),
        None => value,
    }
}

/// The magnitude up to which a multiple of `multiple_of` is still one after it has been read as an `f64`.
fn float_limit(multiple_of: &BigDecimal) -> BigDecimal {
    shifted(&multiple_of.clone().min(BigDecimal::one()), f64::DIGITS.into())
}

/// The numbers that a client can read precisely enough for `multiple_of` to hold.
fn readable_range(multiple_of: Option<&BigDecimal>) -> Interval {
    let [low, high] = match multiple_of.filter(|multiple_of| !multiple_of.is_one()) {
        Some(multiple_of) if multiple_of.is_integer() => [i64::MIN.into(), u64::MAX.into()],
        Some(multiple_of) => [-float_limit(multiple_of), float_limit(multiple_of)],
        None => [f64::MIN, f64::MAX].map(shortest_decimal),
    };
    let bound = |value| Some(Bound { value, is_exclusive: false });
    Interval { low: bound(low), high: bound(high) }
}

/// `value · 10^exponent`
fn shifted(value: &BigDecimal, exponent: i64) -> BigDecimal {
    let (digits, scale) = value.as_bigint_and_exponent();
    BigDecimal::new(digits, scale - exponent)
}

/// The numbers within some closed intervals, or only those of them that are multiples of a given number.
pub(super) struct Numbers {
    intervals: Vec<RangeInclusive<BigDecimal>>,
    multiple_of: Option<BigDecimal>,
    /// The bound on a number that has a point or an exponent. It will be read as an `f64`, whose rounding must not take
    /// it out of the set.
    float_spelling_limit: Option<BigDecimal>,
}

impl Numbers {
    /// The set of the multiples of `multiple_of` within `intervals`, or `None` if it is empty.
    pub fn new(intervals: &[Interval], multiple_of: Option<&BigDecimal>) -> Option<Self> {
        let closed = |interval: &Interval| {
            let Interval { low, high } = interval.and(&readable_range(multiple_of))?;
            let negated_high = high.map(|bound| Bound { value: -bound.value, ..bound });
            Some(lowest(low?, multiple_of)..=-lowest(negated_high?, multiple_of))
        };
        let intervals = Vec::from_iter(intervals.iter().filter_map(closed).filter(|interval| !interval.is_empty()));
        // An `enum` of integers has the canonical spellings of integers.
        let is_integer =
            |interval: &RangeInclusive<BigDecimal>| interval.start() == interval.end() && interval.end().is_integer();
        let multiple_of = multiple_of.cloned().or_else(|| intervals.iter().all(is_integer).then(BigDecimal::one));
        let is_rounded = |bound: &BigDecimal| bound.to_f64().is_none_or(|float| shortest_decimal(float) != *bound);
        let has_rounded_bound =
            intervals.iter().any(|interval| is_rounded(interval.start()) || is_rounded(interval.end()));
        let float_spelling_limit = match &multiple_of {
            Some(multiple_of) if !multiple_of.is_one() => Some(float_limit(multiple_of)),
            _ => has_rounded_bound.then(|| float_limit(&BigDecimal::one())),
        };
        (!intervals.is_empty()).then_some(Self { intervals, multiple_of, float_spelling_limit })
    }

    pub fn interval_count(&self) -> usize {
        self.intervals.len()
    }

    /// Whether `text`, a whole JSON number, is in the set.
    pub fn contains(&self, text: &str) -> bool {
        let is_in_set = |value: BigDecimal| {
            self.is_multiple(&value) && self.intervals.iter().any(|interval| interval.contains(&value))
        };
        text.parse().is_ok_and(is_in_set)
    }

    /// Whether `text`, the beginning of a JSON number, can be continued to one in the set.
    ///
    /// An exponent is counted on only after one digit from 1 to 9, as in scientific notation. Otherwise no digit could
    /// ever be refused, and under a maximum of 100 a model that wrote `1000` would have to add `e-1`.
    pub fn may_begin_with(&self, text: &str, canonical_only: bool) -> bool {
        let wants_plain_integer = canonical_only && self.multiple_of.as_ref().is_some_and(BigDecimal::is_integer);
        let max_characters = if canonical_only { MAX_CANONICAL_CHARACTERS } else { MAX_CHARACTERS };
        if text.len() > max_characters || (wants_plain_integer && text.ends_with(['.', 'e', 'E'])) {
            return false;
        }
        let unsigned = text.trim_start_matches('-');
        let limit = match canonical_only {
            true => self.multiple_of.as_ref().map(float_limit),
            false => self.float_spelling_limit.clone().filter(|_| text.contains(['.', 'e', 'E'])),
        };
        let mut magnitudes = self.intervals.iter().filter_map(|interval| {
            let (low, high) = match text.starts_with('-') {
                true => (-interval.end(), -interval.start()),
                false => (interval.start().clone(), interval.end().clone()),
            };
            let is_only_minus_zero = canonical_only && text.starts_with('-') && high.is_zero();
            let high = limit.iter().cloned().fold(high, BigDecimal::min);
            Some(low.max(BigDecimal::zero())..=high).filter(|range| !range.is_empty() && !is_only_minus_zero)
        });
        match unsigned.split_once(['e', 'E']) {
            _ if unsigned.is_empty() => magnitudes.next().is_some(),
            Some((mantissa, exponent)) => magnitudes.any(|range| self.has_exponent(&range, mantissa, exponent)),
            None => magnitudes.any(|range| self.has_digits(&range, unsigned, !wants_plain_integer)),
        }
    }

    fn is_multiple(&self, value: &BigDecimal) -> bool {
        self.multiple_of.as_ref().is_none_or(|multiple_of| (value % multiple_of).is_zero())
    }

    /// Whether a number in `range` begins with these digits, which may include a point.
    fn has_digits(&self, range: &RangeInclusive<BigDecimal>, digits: &str, may_have_exponent: bool) -> bool {
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let Ok(first) = format!("{whole}.{fraction}0").parse::<BigDecimal>() else { return false };
        // Further digits after the point reach anything from `first` up to, but not including, `end`.
        let end = &first + shifted(&BigDecimal::one(), -(fraction.len() as i64));
        let meets = |shift: i64| {
            let low = shifted(&first, shift).max(range.start().clone());
            let lowest =
                self.multiple_of.as_ref().map_or_else(|| low.clone(), |multiple_of| round_up(&low, multiple_of));
            lowest <= *range.end() && lowest < shifted(&end, shift)
        };
        let limit = &self.float_spelling_limit;
        let is_scientific = |shift: i64| {
            may_have_exponent && whole.len() == 1 && limit.as_ref().is_none_or(|limit| shifted(&end, shift) <= *limit)
        };
        let is_reachable = |shift: &i64| is_scientific(*shift) || (*shift > 0 && !digits.contains('.'));
        meets(0) || (whole != "0" && self.shifts(range, &first).filter(is_reachable).any(meets))
    }

    /// Whether `mantissa` is in `range` under an exponent that begins with `typed`.
    fn has_exponent(&self, range: &RangeInclusive<BigDecimal>, mantissa: &str, typed: &str) -> bool {
        let Ok(mantissa) = mantissa.parse::<BigDecimal>() else { return false };
        let typed_digits = typed.trim_start_matches(['+', '-']);
        let is_typed = |exponent: &i64| {
            let sign_fits = typed.is_empty() || *exponent == 0 || typed.starts_with('-') == (*exponent < 0);
            let spelled = |width: usize| format!("{:0width$}", exponent.abs());
            sign_fits && (1..=MAX_EXPONENT_DIGITS).any(|width| spelled(width).starts_with(typed_digits))
        };
        if mantissa.is_zero() {
            return typed_digits.len() <= MAX_EXPONENT_DIGITS && range.contains(&mantissa);
        }
        let mut values = self.shifts(range, &mantissa).filter(is_typed).map(|shift| shifted(&mantissa, shift));
        values.any(|value| range.contains(&value) && self.is_multiple(&value))
    }

    /// The powers of ten that may bring `value`, which is positive, to a number in `range` other than zero.
    fn shifts(&self, range: &RangeInclusive<BigDecimal>, value: &BigDecimal) -> RangeInclusive<i64> {
        let order = |number: &BigDecimal| match number.is_zero() {
            true => -(MAX_CHARACTERS as i64),
            false => number.order_of_magnitude(),
        };
        let lowest = self.multiple_of.as_ref().map_or(range.start(), |multiple_of| multiple_of.max(range.start()));
        order(lowest) - order(value) - 1..=order(range.end()) - order(value)
    }
}
