//! The example with a real language model, and its answers as the stock OpenAI client gets them.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout},
};

use crate::{
    Fleet,
    example::{Example, text},
    repository,
};

pub const NAME: &str = "storyteller";
pub const PROMPT: &str = "Tell me a long story about a lighthouse keeper.";

pub fn example(fleet: &Fleet) -> Result<Example> {
    ensure!(
        fleet.lab.has_model(),
        "the language model is not installed: run this through ./dev"
    );
    Example::read_named(NAME)
}

/// Waits until the gateway has found that the engine continues an answer.
pub async fn until_resumable(fleet: &Fleet) -> Result<()> {
    fleet.until_condition(NAME, "Resumable", "True", "").await.map(drop)
}

/// One streamed answer, at temperature 0.
pub struct Story {
    /// The one whose copy began it.
    pub member: String,
    pub chunks: Vec<Value>,
    client: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

fn text_of(chunk: &Value) -> &str {
    text(&chunk["choices"][0]["delta"]["content"])
}

impl Story {
    pub async fn begin(fleet: &Fleet, max_tokens: u32) -> Result<Self> {
        Self::answer_to(fleet, &[json!({"role": "user", "content": PROMPT})], max_tokens).await
    }

    pub async fn answer_to(fleet: &Fleet, messages: &[Value], max_tokens: u32) -> Result<Self> {
        let mut command = fleet.lab.tool("llm-python/bin/python");
        command.arg(repository().join("tests/assets/chat.py"));
        command.arg(format!("http://{}/v1", fleet.gateway.address));
        command.arg(format!("{NAME}.default"));
        command.arg(json!({"messages": messages, "max_tokens": max_tokens}).to_string());
        let mut client = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut story = Self {
            member: String::new(),
            chunks: Vec::new(),
            lines: BufReader::new(client.stdout.take().context("no pipe")?).lines(),
            client,
        };
        match story.lines.next_line().await? {
            Some(member) => story.member = member,
            None => story.require_success().await?,
        }
        Ok(story)
    }

    /// The next chunk's text, or `None` at the end. Fails with the client's exception if it has raised one.
    pub async fn read(&mut self) -> Result<Option<&str>> {
        let Some(line) = self.lines.next_line().await? else {
            return self.require_success().await.map(|()| None);
        };
        self.chunks.push(serde_json::from_str(&line)?);
        Ok(self.chunks.last().map(text_of))
    }

    /// Reads until there are so many chunks in all.
    pub async fn read_to(&mut self, chunks: usize) -> Result<()> {
        while self.chunks.len() < chunks {
            self.read().await?.context("the story is too short")?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Self> {
        while self.read().await?.is_some() {}
        Ok(self)
    }

    async fn require_success(&mut self) -> Result<()> {
        let mut errors = BufReader::new(self.client.stderr.take().context("it has ended before")?).lines();
        let mut exception = String::new();
        while let Some(line) = errors.next_line().await? {
            exception = line;
        }
        ensure!(self.client.wait().await?.success(), "{exception}");
        Ok(())
    }

    pub fn text(&self) -> String {
        self.chunks.iter().map(text_of).collect()
    }

    /// When each chunk with text came, in seconds since the request.
    pub fn token_times(&self) -> Vec<f64> {
        let tokens = self.chunks.iter().filter(|chunk| !text_of(chunk).is_empty());
        tokens.filter_map(|chunk| chunk["seconds"].as_f64()).collect()
    }

    /// In seconds, between two tokens.
    pub fn longest_pause(&self) -> f64 {
        self.token_times()
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .fold(0.0, f64::max)
    }
}
