//! How far the values of one run are from those of another.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::folder::{Array, Elements};

/// How far one value is from the earlier run's.
#[derive(Serialize)]
pub struct Difference {
    name: String,
    /// The norm of the difference, as a share of the earlier value's norm; for indices, the share that differ. It is
    /// infinite if only one of the runs has a number somewhere.
    error: f64,
    /// The largest difference of one element. Two indices differ by 1 or by 0.
    max_difference: f64,
    /// The row of that element, which is its token.
    row: usize,
    /// The cosine of the angle between the two. Indices have none, and nor has a value of zeros.
    cosine: Option<f64>,
}

impl Difference {
    fn new(name: &str, later: &Array, earlier: &Array) -> Result<Self> {
        // Other programs often put an axis for the batch in front.
        let long_axes = |array: &Array| Vec::from_iter(array.shape.iter().copied().filter(|&axis| axis != 1));
        ensure!(long_axes(later) == long_axes(earlier), "{name} is {:?}, and was {:?}", later.shape, earlier.shape);
        let (distances, error, cosine) = match (&later.elements, &earlier.elements) {
            (Elements::Floats(later), Elements::Floats(earlier)) => {
                let distances = Vec::from_iter(later.iter().zip(earlier).map(|(&a, &b)| distance(a, b)));
                let squares = distances.iter().map(|&distance| f64::from(distance).powi(2)).sum::<f64>();
                let earlier_squares = dot(earlier, earlier);
                let error = if squares == 0.0 { 0.0 } else { (squares / earlier_squares).sqrt() };
                let cosine = dot(later, earlier) / (dot(later, later) * earlier_squares).sqrt();
                (distances, error, cosine.is_finite().then_some(cosine))
            }
            (Elements::Indices(later), Elements::Indices(earlier)) => {
                let distances = Vec::from_iter(later.iter().zip(earlier).map(|(a, b)| f32::from(a != b)));
                let error = distances.iter().copied().map(f64::from).sum::<f64>() / distances.len().max(1) as f64;
                (distances, error, None)
            }
            _ => bail!("{name} holds indices in one run, and floats in the other"),
        };
        let largest = distances.iter().copied().fold(0.0, f32::max);
        let position = distances.iter().position(|&distance| distance == largest).unwrap_or(0);
        let row = position.checked_div(later.shape.iter().skip(1).product()).unwrap_or(0);
        Ok(Self { name: name.to_owned(), error, max_difference: largest.into(), row, cosine })
    }
}

/// The distance of two elements. What is no finite number is infinitely far from all but its like.
fn distance(a: f32, b: f32) -> f32 {
    if a == b || (a.is_nan() && b.is_nan()) {
        0.0
    } else if a.is_finite() && b.is_finite() {
        (a - b).abs()
    } else {
        f32::INFINITY
    }
}

/// The dot product, over the elements that are finite in both.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).filter(|product| product.is_finite()).sum()
}

/// The differences of two runs, in order. It displays as a table.
pub struct Comparison {
    /// The largest error that is no departure.
    tolerance: f64,
    values: Vec<Difference>,
}

impl Comparison {
    pub fn new(tolerance: f64) -> Self {
        Self { tolerance, values: Vec::new() }
    }

    pub fn add(&mut self, name: &str, later: &Array, earlier: &Array) -> Result<()> {
        self.values.push(Difference::new(name, later, earlier)?);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// The first value whose error is above the tolerance.
    pub fn departure(&self) -> Option<&Difference> {
        self.values.iter().find(|value| value.error > self.tolerance)
    }

    /// The outcome in one sentence.
    pub fn verdict(&self) -> String {
        match self.departure() {
            Some(Difference { name, error, .. }) => {
                format!("the first value that departs is {name}, with an error of {error:.1e}")
            }
            None if self.tolerance == 0.0 => "every value is the same in both runs".to_owned(),
            None => format!("every value agrees within {:e}", self.tolerance),
        }
    }

    pub fn to_json(&self) -> Value {
        json!({"ok": self.departure().is_none(), "departure": self.departure(), "values": self.values})
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    error  max difference  in row     cosine  value")?;
        for Difference { name, error, max_difference, row, cosine } in &self.values {
            let row = if *max_difference == 0.0 { "-".to_owned() } else { row.to_string() };
            let cosine = cosine.map_or("-".to_owned(), |cosine| format!("{cosine:.6}"));
            writeln!(f, "{error:9.2e} {max_difference:15.2e} {row:>7} {cosine:>10}  {name}")?;
        }
        write!(f, "\n{}", self.verdict())
    }
}
