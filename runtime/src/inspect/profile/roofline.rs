//! A profile as a roofline picture.

use super::{Profile, StepProfile};

/// The plot's edges, in pixels.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 640.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 470.0;
/// The kinds that take longest have a number and a line in the legend.
const NAMED: usize = 12;
const COLOURS: [&str; 4] = ["#1a63c4", "#a85a00", "#1b7a3d", "#8a3ffc"];

/// A logarithmic axis over whole powers of ten.
struct Axis {
    powers: [f64; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn over(values: impl Iterator<Item = f64> + Clone, pixels: [f64; 2]) -> Self {
        let powers = values.map(|value| value.log10().clamp(-6.0, 9.0));
        Self {
            powers: [(powers.clone().fold(9.0, f64::min) - 0.1).floor(), (powers.fold(-6.0, f64::max) + 0.1).ceil()],
            pixels,
        }
    }

    fn place(&self, value: f64) -> f64 {
        let Self { powers: [low, high], pixels: [start, end] } = *self;
        start + (end - start) * (value.log10() - low) / (high - low)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> {
        (self.powers[0] as i32..=self.powers[1] as i32)
            .map(|power| 10f64.powi(power))
            .map(|value| (value, self.place(value)))
    }
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, "?");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{content}</text>\n")
}

impl Profile {
    /// An SVG picture of each kind of step: its operations per byte against its operations per second, under the roofs
    /// that the devices' ceilings make. A disc's area is its share of the time.
    pub fn roofline(&self) -> String {
        let mut kinds = Vec::from_iter(
            self.kinds.iter().filter(|kind| kind.operations > 0 && kind.bytes > 0 && kind.seconds > 0.0),
        );
        kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let point =
            |kind: &StepProfile| [kind.bytes as f64, 1e9 * kind.seconds].map(|per| kind.operations as f64 / per);
        // Each has its device, its name, its slope in GB/s and its height in Gop/s.
        let roofs =
            self.ceilings.iter().enumerate().flat_map(|(at, it)| {
                it.rates().map(move |(name, peak)| (at, name, it.bytes_per_second / 1e9, peak / 1e9))
            });
        let points =
            kinds.iter().map(|kind| point(kind)).chain(roofs.clone().map(|(.., slope, peak)| [peak / slope, peak]));
        let (x, y) = (
            Axis::over(points.clone().map(|it| it[0]), [LEFT, RIGHT]),
            Axis::over(points.map(|it| it[1]), [BOTTOM, TOP]),
        );

        let mut svg = text(LEFT, 28.0, "font-size=\"14\" font-weight=\"bold\"", &self.title());
        for (value, at) in x.ticks() {
            svg += &format!("<path d=\"M{at:.1} {TOP}V{BOTTOM}\" stroke=\"#e2e6ea\"/>\n");
            svg += &text(at, BOTTOM + 18.0, "text-anchor=\"middle\"", &value.to_string());
        }
        for (value, at) in y.ticks() {
            svg += &format!("<path d=\"M{LEFT} {at:.1}H{RIGHT}\" stroke=\"#e2e6ea\"/>\n");
            svg += &text(LEFT - 8.0, at + 4.0, "text-anchor=\"end\"", &value.to_string());
        }
        svg += &text(
            LEFT.midpoint(RIGHT),
            BOTTOM + 40.0,
            "text-anchor=\"middle\"",
            "operations per byte of weights and state",
        );
        svg += &text(-TOP.midpoint(BOTTOM), 18.0, "text-anchor=\"middle\" transform=\"rotate(-90)\"", "Gop/s");
        for (device, name, slope, peak) in roofs {
            let (colour, height) = (COLOURS[device % COLOURS.len()], y.place(peak));
            let first = 10f64.powf(x.powers[0]).max(10f64.powf(y.powers[0]) / slope);
            let line = format!(
                "M{:.1} {:.1}L{:.1} {height:.1}H{RIGHT}",
                x.place(first),
                y.place(first * slope),
                x.place(peak / slope)
            );
            svg += &format!("<path d=\"{line}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.5\"/>\n");
            svg += &text(
                RIGHT - 4.0,
                height - 5.0,
                &format!("text-anchor=\"end\" fill=\"{colour}\""),
                &format!("{name} {peak:.0}"),
            );
        }
        for (rank, kind) in kinds.iter().enumerate() {
            let ([across, up], share) = (point(kind), kind.seconds / self.wall_seconds);
            let (across, up, radius, colour) =
                (x.place(across), y.place(up), 2.5 + 22.0 * share.sqrt(), COLOURS[kind.device % COLOURS.len()]);
            svg += &format!(
                "<circle cx=\"{across:.1}\" cy=\"{up:.1}\" r=\"{radius:.1}\" fill=\"{colour}\" fill-opacity=\"0.3\" stroke=\"{colour}\"/>\n"
            );
            if rank < NAMED {
                // Discs often coincide, so each has a line to its name.
                let (row, reached) = (TOP + 14.0 + 35.0 * rank as f64, 100.0 * kind.ideal_seconds / kind.seconds);
                svg += &format!(
                    "<path d=\"M{across:.1} {up:.1}L{RIGHT} {row}h14\" fill=\"none\" stroke=\"#8894a1\" stroke-opacity=\"0.35\"/>\n"
                );
                svg += &text(RIGHT + 20.0, row, "", &kind.name);
                svg += &text(
                    RIGHT + 20.0,
                    row + 14.0,
                    "fill=\"#5d6977\"",
                    &format!("{:.1}% of the time, at {reached:.0}% of its roof", 100.0 * share),
                );
            }
        }
        let page =
            "xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 920 530\" font-family=\"sans-serif\" font-size=\"12\"";
        format!("<svg {page}>\n<rect width=\"920\" height=\"530\" fill=\"#fff\"/>\n{svg}</svg>\n")
    }
}
