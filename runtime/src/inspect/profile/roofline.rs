//! A profile as a roofline plot.

use super::{Profile, StepProfile};

// The plot's edges, in pixels.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 640.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 470.0;
/// This many of the kinds that take longest have a line in the legend.
const LEGEND_ENTRIES: usize = 12;
/// The colours of the devices, in turn.
const COLOURS: [&str; 4] = ["#1a63c4", "#a85a00", "#1b7a3d", "#8a3ffc"];

/// A place in the plot.
#[derive(Clone, Copy)]
struct Point {
    /// The arithmetic intensity, in operations per byte.
    intensity: f64,
    /// The rate, in Gop/s.
    rate: f64,
}

impl Point {
    fn of(kind: &StepProfile) -> Self {
        let operations = kind.operations as f64;
        Self { intensity: operations / kind.bytes as f64, rate: operations / (1e9 * kind.seconds) }
    }
}

/// The limit that one device sets on arithmetic in one type.
struct Roof {
    device: usize,
    type_name: &'static str,
    /// The slope, in GB/s.
    bandwidth: f64,
    /// Where the slope meets the peak rate.
    ridge: Point,
}

/// A logarithmic axis over whole powers of ten.
struct Axis {
    low_power: f64,
    high_power: f64,
    start_pixel: f64,
    end_pixel: f64,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64> + Clone, start_pixel: f64, end_pixel: f64) -> Self {
        let powers = values.map(|value| value.log10().clamp(-6.0, 9.0));
        let low_power = (powers.clone().fold(9.0, f64::min) - 0.1).floor();
        let high_power = (powers.fold(-6.0, f64::max) + 0.1).ceil();
        Self { low_power, high_power, start_pixel, end_pixel }
    }

    fn pixel(&self, value: f64) -> f64 {
        let share = (value.log10() - self.low_power) / (self.high_power - self.low_power);
        self.start_pixel + (self.end_pixel - self.start_pixel) * share
    }

    fn lowest(&self) -> f64 {
        10f64.powf(self.low_power)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (self.low_power as i32..=self.high_power as i32).map(|power| 10f64.powi(power))
    }
}

/// The axes, and the SVG elements that have been drawn on them.
struct Plot {
    x: Axis,
    y: Axis,
    svg: String,
}

impl Plot {
    /// Draws `content` as text, whatever characters it has.
    fn text(&mut self, x: f64, y: f64, attributes: &str, content: &str) {
        let content = content.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, "?");
        self.svg += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{content}</text>\n");
    }

    fn draw_grid(&mut self) {
        let centred = "text-anchor=\"middle\"";
        for value in Vec::from_iter(self.x.ticks()) {
            let x = self.x.pixel(value);
            self.svg += &format!("<path d=\"M{x:.1} {TOP}V{BOTTOM}\" stroke=\"#e2e6ea\"/>\n");
            self.text(x, BOTTOM + 18.0, centred, &value.to_string());
        }
        for value in Vec::from_iter(self.y.ticks()) {
            let y = self.y.pixel(value);
            self.svg += &format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\" stroke=\"#e2e6ea\"/>\n");
            self.text(LEFT - 8.0, y + 4.0, "text-anchor=\"end\"", &value.to_string());
        }
        self.text(LEFT.midpoint(RIGHT), BOTTOM + 40.0, centred, "operations per byte of weights and state");
        self.text(-TOP.midpoint(BOTTOM), 18.0, &format!("{centred} transform=\"rotate(-90)\""), "Gop/s");
    }

    fn draw_roof(&mut self, roof: &Roof) {
        let colour = COLOURS[roof.device % COLOURS.len()];
        let first_intensity = self.x.lowest().max(self.y.lowest() / roof.bandwidth);
        let start_x = self.x.pixel(first_intensity);
        let start_y = self.y.pixel(first_intensity * roof.bandwidth);
        let ridge_x = self.x.pixel(roof.ridge.intensity);
        let ridge_y = self.y.pixel(roof.ridge.rate);
        let line = format!("M{start_x:.1} {start_y:.1}L{ridge_x:.1} {ridge_y:.1}H{RIGHT}");
        self.svg += &format!("<path d=\"{line}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.5\"/>\n");
        let label = format!("{} {:.0}", roof.type_name, roof.ridge.rate);
        self.text(RIGHT - 4.0, ridge_y - 5.0, &format!("text-anchor=\"end\" fill=\"{colour}\""), &label);
    }

    /// Draws the disc of a kind that has this `share` of the time, and that takes longer than all but `rank` others.
    fn draw_kind(&mut self, kind: &StepProfile, share: f64, rank: usize) {
        let point = Point::of(kind);
        let x = self.x.pixel(point.intensity);
        let y = self.y.pixel(point.rate);
        let radius = 2.5 + 22.0 * share.sqrt();
        let colour = COLOURS[kind.device % COLOURS.len()];
        let paint = format!("fill=\"{colour}\" fill-opacity=\"0.3\" stroke=\"{colour}\"");
        self.svg += &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius:.1}\" {paint}/>\n");
        if rank < LEGEND_ENTRIES {
            // Discs often coincide, so each has a line to its name.
            let legend_y = TOP + 14.0 + 35.0 * rank as f64;
            let paint = "fill=\"none\" stroke=\"#8894a1\" stroke-opacity=\"0.35\"";
            self.svg += &format!("<path d=\"M{x:.1} {y:.1}L{RIGHT} {legend_y}h14\" {paint}/>\n");
            self.text(RIGHT + 20.0, legend_y, "", &kind.name);
            let efficiency = 100.0 * kind.ideal_seconds / kind.seconds;
            let detail = format!("{:.1}% of the time, at {efficiency:.0}% of its roof", 100.0 * share);
            self.text(RIGHT + 20.0, legend_y + 14.0, "fill=\"#5d6977\"", &detail);
        }
    }
}

impl Profile {
    /// An SVG plot of each kind of step: its operations per byte against its operations per second, under the roofs
    /// that the devices' ceilings make. A disc's area is its share of the time.
    pub fn roofline(&self) -> String {
        let is_plottable = |kind: &&StepProfile| kind.operations > 0 && kind.bytes > 0 && kind.seconds > 0.0;
        let mut kinds = Vec::from_iter(self.kinds.iter().filter(is_plottable));
        kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let roofs = self.roofs();

        let points = kinds.iter().map(|kind| Point::of(kind)).chain(roofs.iter().map(|roof| roof.ridge));
        let x = Axis::over(points.clone().map(|point| point.intensity), LEFT, RIGHT);
        let y = Axis::over(points.map(|point| point.rate), BOTTOM, TOP);
        let mut plot = Plot { x, y, svg: String::new() };
        plot.text(LEFT, 28.0, "font-size=\"14\" font-weight=\"bold\"", &self.title());
        plot.draw_grid();
        for roof in &roofs {
            plot.draw_roof(roof);
        }
        for (rank, kind) in kinds.iter().enumerate() {
            plot.draw_kind(kind, kind.seconds / self.wall_seconds, rank);
        }
        let page =
            "xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 920 530\" font-family=\"sans-serif\" font-size=\"12\"";
        format!("<svg {page}>\n<rect width=\"920\" height=\"530\" fill=\"#fff\"/>\n{}</svg>\n", plot.svg)
    }

    fn roofs(&self) -> Vec<Roof> {
        let mut roofs = Vec::new();
        for (device, ceilings) in self.ceilings.iter().enumerate() {
            let bandwidth = ceilings.bytes_per_second / 1e9;
            for (type_name, peak) in ceilings.rates() {
                let rate = peak / 1e9;
                roofs.push(Roof { device, type_name, bandwidth, ridge: Point { intensity: rate / bandwidth, rate } });
            }
        }
        roofs
    }
}
