//! One streamed answer, as its client gets it, however many copies it comes from.

use std::{collections::BTreeSet, mem};

use serde_json::{Map, Value};

use crate::{
    Call, Obstacle, Request,
    chunk::{Chunk, Usage, is_set},
    events::{self, EventSplitter, MAX_EVENT_BYTES},
    seam::{self, Envelope, Seam},
};

/// The events before the first with content are held back, up to this size.
const MAX_HELD_BYTES: usize = 64 << 10;
/// Further choices of one answer are not followed.
const MAX_CHOICES: usize = 4096;

/// Why a copy's stream is of no more use.
#[derive(Debug, PartialEq)]
pub enum Break {
    /// It has ended, or was aborted, before every choice had finished.
    Unfinished,
    /// It has an error event, with this data.
    Error { data: String, blames_request: bool },
    /// It has an event of over 1 MiB, or a continuation has turned into something other than text.
    Malformed,
}

/// What to do after a [`Break`] or a cut.
pub enum Next {
    /// Send this body. If the client has had nothing, any copy may answer it.
    Send(Vec<u8>),
    /// Send the client's own body again.
    SendAgain,
    /// The answer is whole, and has been ended.
    Ended,
}

/// The text that the client has had, while the answer can be continued.
#[derive(Default)]
struct Kept {
    text: String,
    /// Those of the text without the white space at its end.
    trimmed_tokens: u64,
}

pub struct Answer {
    call: Call,
    /// The gateway has asked the engine for usage, which the client gets only as far as it has asked too.
    adds_usage: bool,
    wants_usage: bool,
    wants_usage_in_each_chunk: bool,
    expected_choices: usize,

    splitter: EventSplitter,
    held: Vec<u8>,
    has_begun: bool,
    envelope: Option<Envelope>,
    kept: Result<Kept, Obstacle>,
    /// `None` unless the present stream is a continuation.
    seam: Option<Seam>,
    finished: BTreeSet<u32>,
    tokens: u64,
    parts: u64,
    usage: Option<Usage>,
    has_sent_usage: bool,
    has_ended: bool,
}

impl Answer {
    /// Without an obstacle, the request must be sent as [`Request::continued`] gives it.
    pub fn new(call: Call, request: &Request<'_>, obstacle: Option<Obstacle>) -> Self {
        let options = request.stream_options();
        let wants_usage = options.include_usage == Some(true);
        Self {
            call,
            adds_usage: obstacle.is_none(),
            wants_usage,
            wants_usage_in_each_chunk: wants_usage && options.continuous_usage_stats == Some(true),
            expected_choices: request.choices().min(MAX_CHOICES),
            splitter: EventSplitter::default(),
            held: Vec::new(),
            has_begun: false,
            envelope: None,
            kept: obstacle.map_or(Ok(Kept::default()), Err),
            seam: None,
            finished: BTreeSet::new(),
            tokens: 0,
            parts: 0,
            usage: None,
            has_sent_usage: false,
            has_ended: false,
        }
    }

    /// Whether the client has had any event.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Whether the client has had `[DONE]`.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// `None` while the answer can be continued.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.kept.as_ref().err().copied()
    }

    /// The engine's own count, or else the number of chunks with content.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The number of events with content, also in a form that is not known.
    pub fn parts(&self) -> u64 {
        self.parts
    }

    /// Chat templates remove or move what a model has thought aloud. This reads the whole text.
    pub fn has_thought_aloud(&self) -> bool {
        self.call == Call::Chat && self.kept.as_ref().is_ok_and(|kept| kept.text.contains("<think>"))
    }

    /// The memory that it takes beyond its own size.
    pub fn bytes(&self) -> usize {
        let kept = self.kept.as_ref().map_or(0, |kept| kept.text.capacity());
        kept + self.held.len() + self.splitter.unfinished_bytes()
    }

    /// From now on the answer cannot be continued.
    pub fn obstruct(&mut self, obstacle: Obstacle) {
        if self.kept.is_ok() {
            self.kept = Err(obstacle);
        }
    }

    /// Whether every choice has finished.
    pub fn is_whole(&self) -> bool {
        self.finished.len() >= self.expected_choices
    }

    /// Takes bytes of the present stream, and adds to `out` the whole events that the client should get.
    pub fn receive(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Break> {
        self.splitter.push(bytes);
        while !self.has_ended
            && let Some(event) = self.splitter.next_event()
        {
            self.receive_event(&event, out)?;
        }
        if self.splitter.unfinished_bytes() > MAX_EVENT_BYTES {
            return Err(Break::Malformed);
        }
        Ok(())
    }

    /// Ends an answer whose stream has broken off after its last token. Returns whether it was one.
    pub fn end_if_whole(&mut self, out: &mut Vec<u8>) -> bool {
        if self.is_whole() {
            self.end(out);
        }
        self.has_ended
    }

    /// Forgets the present stream. `request` is the client's own.
    pub fn next(&mut self, request: &Request<'_>, out: &mut Vec<u8>) -> Result<Next, Obstacle> {
        self.splitter = EventSplitter::default();
        if self.end_if_whole(out) {
            return Ok(Next::Ended);
        }
        if request.is_stored() {
            return Err(Obstacle::Stored);
        }
        if !self.has_begun {
            self.held.clear();
            self.envelope = None;
            self.usage = None;
            self.tokens = 0;
            return Ok(if self.adds_usage {
                Next::Send(request.continued(self.call, "", 0))
            } else {
                Next::SendAgain
            });
        }
        let kept = self.kept.as_ref().map_err(|obstacle| *obstacle)?;
        if self.has_thought_aloud() {
            return Err(Obstacle::Reasoning);
        }
        let (text, tokens) = match self.call {
            Call::Chat => (kept.text.trim_end(), kept.trimmed_tokens),
            _ => (&*kept.text, self.tokens),
        };
        if request.token_limit().is_some_and(|limit| self.tokens >= limit) {
            events::write(out, self.envelope.clone().unwrap_or_default().length_chunk(self.call));
            self.end(out);
            return Ok(Next::Ended);
        }
        self.seam = Some(Seam {
            tokens,
            blanks: kept.text[text.len()..].chars().count(),
        });
        self.tokens = tokens;
        Ok(Next::Send(request.continued(self.call, text, tokens)))
    }

    fn end(&mut self, out: &mut Vec<u8>) {
        if let Some(usage) = self.usage
            && self.wants_usage
            && self.adds_usage
            && !self.has_sent_usage
        {
            events::write(out, self.envelope.clone().unwrap_or_default().usage_chunk(usage));
        }
        events::write(out, "[DONE]");
        self.has_ended = true;
    }

    fn receive_event(&mut self, event: &[u8], out: &mut Vec<u8>) -> Result<(), Break> {
        let Some(data) = events::data(event) else {
            // A comment keeps the client's connection alive, and is no part of the answer.
            out.extend(event);
            return Ok(());
        };
        // `ray.serve.llm` adds this whatever has happened.
        if data.starts_with(b"[DONE]") {
            if !self.is_whole() {
                return Err(Break::Unfinished);
            }
            self.end(out);
            return Ok(());
        }
        let Ok(chunk) = serde_json::from_slice::<Chunk<'_>>(&data) else {
            self.record_obstacle(Obstacle::NotPlainText)?;
            self.parts += 1;
            self.begin(out);
            out.extend(event);
            return Ok(());
        };
        check_for_failure(&chunk, &data)?;
        if let Some(obstacle) = chunk.choices.iter().find_map(|choice| choice.obstacle()) {
            self.record_obstacle(obstacle)?;
        }
        if chunk.choices.len() > 1 || chunk.choices.iter().any(|choice| choice.index > 0) {
            self.record_obstacle(Obstacle::Choices)?;
        }
        if self.envelope.is_none() && self.adds_usage {
            self.envelope = Some(Envelope::of(&data));
        }
        self.receive_chunk(&chunk, &data, event, out);
        Ok(())
    }

    /// A continuation must not bring the client what the first answer could not have had there.
    fn record_obstacle(&mut self, obstacle: Obstacle) -> Result<(), Break> {
        self.obstruct(obstacle);
        if self.seam.is_some() {
            Err(Break::Malformed)
        } else {
            Ok(())
        }
    }

    fn begin(&mut self, out: &mut Vec<u8>) {
        self.has_begun = true;
        out.extend(mem::take(&mut self.held));
    }

    fn receive_chunk(&mut self, chunk: &Chunk<'_>, data: &[u8], event: &[u8], out: &mut Vec<u8>) {
        let has_content = (chunk.choices.iter()).any(|choice| !choice.text().is_empty() || choice.obstacle().is_some());
        let finishing = chunk.choices.iter().filter(|choice| choice.finish_reason().is_some());
        let is_finishing = finishing.clone().next().is_some();
        self.finished.extend(
            finishing
                .map(|choice| choice.index)
                .take(MAX_CHOICES - self.finished.len()),
        );
        self.parts += u64::from(has_content);
        self.count_tokens(chunk.usage(), has_content);

        let mut text = chunk.choices.first().map_or("", |choice| choice.text());
        if let Some(seam) = &mut self.seam {
            text = seam.mend(text);
        }
        if let Ok(kept) = &mut self.kept {
            kept.text.push_str(text);
            if !text.trim().is_empty() {
                kept.trimmed_tokens = self.tokens;
            }
        }

        let is_only_usage = chunk.choices.is_empty() && chunk.usage.is_some();
        if is_only_usage && self.adds_usage && !self.wants_usage {
            return;
        }
        self.has_sent_usage |= is_only_usage;
        let keeps_usage = !self.adds_usage || is_only_usage || self.wants_usage_in_each_chunk;
        if has_content || is_finishing || self.held.len() > MAX_HELD_BYTES {
            self.begin(out);
        }
        if self.seam.is_some() {
            if !text.is_empty() || is_finishing || is_only_usage {
                events::write(out, self.rewrite(data, text, keeps_usage));
            }
            return;
        }
        let out = if self.has_begun { out } else { &mut self.held };
        match chunk.usage.filter(|_| !keeps_usage) {
            None => out.extend(event),
            Some(usage) => write_without(out, data, usage.get()),
        }
    }

    fn count_tokens(&mut self, usage: Option<Usage>, has_content: bool) {
        let Some(mut usage) = usage else {
            self.tokens = self.tokens.saturating_add(has_content.into());
            return;
        };
        if let Some(seam) = &mut self.seam {
            usage = seam.correct(usage, self.usage.map(|known| known.prompt_tokens));
        }
        self.tokens = usage.completion_tokens;
        self.usage = Some(usage);
    }

    fn rewrite(&self, data: &[u8], text: &str, keeps_usage: bool) -> Value {
        let mut chunk: Map<String, Value> = serde_json::from_slice(data).unwrap_or_default();
        self.envelope.iter().for_each(|envelope| envelope.put_on(&mut chunk));
        seam::set_text(&mut chunk, text);
        if let Some(usage) = chunk.get_mut("usage").filter(|usage| !usage.is_null()) {
            *usage = self.usage.filter(|_| keeps_usage).map_or(Value::Null, seam::usage_json);
        }
        chunk.into()
    }
}

fn check_for_failure(chunk: &Chunk<'_>, data: &[u8]) -> Result<(), Break> {
    if is_set(chunk.error) {
        let data: Value = serde_json::from_slice(data).unwrap_or_default();
        let code = data["error"]["code"].as_u64().unwrap_or(500);
        return Err(Break::Error {
            blames_request: (400..500).contains(&code) && !matches!(code, 408 | 429 | 499),
            data: data.to_string(),
        });
    }
    // vLLM gives these to the requests that it drops when it stops.
    let mut reasons = chunk.choices.iter().filter_map(|choice| choice.finish_reason());
    if reasons.any(|reason| matches!(reason, "abort" | "error")) {
        return Err(Break::Unfinished);
    }
    Ok(())
}

/// Writes an event whose data has `null` in place of `part`, which must be a slice of it.
fn write_without(out: &mut Vec<u8>, data: &[u8], part: &str) {
    let start = part.as_ptr().addr() - data.as_ptr().addr();
    out.extend(b"data: ");
    let first = out.len();
    out.extend(&data[..start]);
    out.extend(b"null");
    out.extend(&data[start + part.len()..]);
    // Data of several lines is JSON, in which a line break is only white space.
    if memchr::memchr(b'\n', &out[first..]).is_some() {
        out[first..]
            .iter_mut()
            .filter(|byte| **byte == b'\n')
            .for_each(|byte| *byte = b' ');
    }
    out.extend(b"\n\n");
}
