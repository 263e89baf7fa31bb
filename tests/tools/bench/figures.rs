//! What the runs have measured.

use tokio::time::Instant;

/// The values of each figure by name, in the order in which they first came.
#[derive(Default)]
pub struct Figures(Vec<(String, Vec<f64>)>);

/// Rounds to three digits or so.
fn rounded(value: f64) -> String {
    let is_whole = value.fract() == 0.0;
    let decimals = [100.0, 10.0, 0.1]
        .iter()
        .take_while(|bound| !is_whole && value.abs() < **bound)
        .count();
    format!("{value:.decimals$}")
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent / 100).min(values.len() - 1)]
}

impl Figures {
    pub fn record(&mut self, name: impl Into<String>, value: f64) {
        let name = name.into();
        eprintln!("    {name}: {}", rounded(value));
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => self.0.push((name, vec![value])),
        }
    }

    pub fn record_time(&mut self, name: &str, from: Instant, to: Instant) {
        self.record(format!("{name}, s"), (to - from).as_secs_f64());
    }

    pub fn print(self, title: &str) {
        println!("\n| {title} | Median (range) |\n|---|---|");
        for (name, mut values) in self.0 {
            let [least, median, most] = [0, 50, 100].map(|percent| rounded(percentile(&mut values, percent)));
            println!("| {name} | {median} ({least} to {most}) |");
        }
    }
}
