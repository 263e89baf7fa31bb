//! Token streams of a real model in two clusters.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{
    Fleet, Lab,
    example::Example,
    story::{self, NAME, PROMPT, Story},
};
use serde_json::{Value, json};

use crate::{figures::Figures, gateway};

const CUT_AFTER_CHUNKS: usize = 40;
const CONVERSATIONS: usize = 6;
const TURNS: usize = 4;

pub async fn run(lab: &Arc<Lab>, runs: u8) -> Result<()> {
    gateway::run_token_streams(runs).await?;

    let mut fleet = Fleet::start(lab).await?;
    fleet.add_members(&["east", "west"]).await?;
    let example = story::example(&fleet)?
        .without_standby()
        .with("placement.active", json!(2));
    example.deploy(&fleet).await?;
    story::until_resumable(&fleet).await?;
    let mut figures = Figures::default();
    for run in 0..runs {
        for affinity in [Value::Null, json!({"promptPrefix": true})] {
            let name = if affinity.is_null() { "without" } else { "with" };
            let seconds = first_tokens(&fleet, example.clone(), affinity, &format!("{name}-{run}")).await?;
            figures.record(
                format!("To the first token of a later turn, {name} affinity, s"),
                seconds,
            );
        }
    }
    for run in 0..runs {
        seam(&mut fleet, run, &mut figures).await?;
    }
    figures.print("Token streams of a real model");
    Ok(())
}

fn user(content: String) -> Value {
    json!({"role": "user", "content": content})
}

/// The mean over all turns but the first of each conversation. `salt` keeps earlier prompts out of the engines' caches.
async fn first_tokens(fleet: &Fleet, example: Example, affinity: Value, salt: &str) -> Result<f64> {
    // The host only shows when the gateway has the new route.
    let host = format!("{salt}.example.com");
    example
        .with("traffic.affinity", affinity)
        .with("traffic.hosts", json!([host]))
        .deploy(fleet)
        .await?;
    fleet.until_gateway_has_saved(&host).await?;
    let mut total = 0.0;
    for conversation in 0..CONVERSATIONS {
        let mut messages = Vec::new();
        for turn in 0..TURNS {
            let notes = "The keeper climbed the stairs, trimmed the wick and watched the ships go by. ".repeat(8);
            messages.push(user(format!(
                "Log {conversation} {salt}, day {turn}. {notes}What happened?"
            )));
            let answer = Story::answer_to(fleet, &messages, 4).await?.finish().await?;
            if turn > 0 {
                total += answer.token_times().first().context("the answer is empty")?;
            }
            messages.push(json!({"role": "assistant", "content": answer.text()}));
        }
    }
    Ok(total / (CONVERSATIONS * (TURNS - 1)) as f64)
}

/// Cuts the member that tells a story off from the network, which to the gateway is its death.
async fn seam(fleet: &mut Fleet, run: u8, figures: &mut Figures) -> Result<()> {
    fleet
        .until_status(NAME, "both copies serve", |status| {
            status.copies.iter().filter(|copy| copy.ready).count() == 2
        })
        .await?;
    let mut story = Story::answer_to(fleet, &[user(format!("{run}. {PROMPT}"))], 120).await?;
    story.read_to(CUT_AFTER_CHUNKS).await?;
    let member = story.member.clone();
    let said = story.text();
    fleet.member(&member)?.cut_off().await?;
    let story = story.finish().await?;
    ensure!(
        story.chunks.len() > 2 * CUT_AFTER_CHUNKS,
        "the story is too short to have been cut"
    );
    figures.record("The pause at the seam, s", story.longest_pause());

    let as_long = Story::answer_to(fleet, &[user(format!("Again, {run}. {PROMPT}{said}"))], 4)
        .await?
        .finish()
        .await?;
    let prefill = *as_long.token_times().first().context("the answer is empty")?;
    figures.record("To the first token of a new prompt of that length, s", prefill);
    fleet.member(&member)?.recover().await?;
    fleet.until_member_is(&member, "Ready").await
}
