//! `./dev demo --llm`: a story that outlives the cluster which began it.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use rayfleet_lab::{
    Fleet, metric_in,
    story::{self, NAME, PROMPT, Story},
};

use crate::scenario::apply_example;

const TOKENS: u32 = 200;
const KILL_AFTER_CHUNKS: usize = 40;

pub async fn tell(fleet: &mut Fleet) -> Result<()> {
    let metrics = fleet.gateway.expose_metrics().await?;
    apply_example(fleet, NAME).await?;
    story::until_resumable(fleet).await?;

    println!("\nAsking with the stock OpenAI client, which does not retry: {PROMPT}\n");
    let mut story = Story::begin(fleet, TOKENS).await?;
    let member = story.member.clone();
    while let Some(text) = story.read().await? {
        print!("{text}");
        if story.chunks.len() == KILL_AFTER_CHUNKS {
            fleet.member(&member)?.kill().await?;
            print!(" <<< {member} has been killed, with its model, its Ray and its Kubernetes >>> ");
        }
        stdout().flush()?;
    }

    let page = rayfleet_lab::get(metrics, "/metrics").await?;
    let continued = metric_in(
        &page,
        "rayfleet_gateway_broken_token_streams_total",
        &["Continued", &member],
    );
    ensure!(
        continued.unwrap_or(0.0) > 0.0,
        "the story had ended before its cluster did"
    );
    println!(
        "\n\nThe client saw one answer and no error. Its longest pause between two tokens was {:.2} s",
        story.longest_pause()
    );
    Ok(())
}
