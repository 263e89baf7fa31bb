//! Answers the questions that `rayfleet doctor` has the control plane ask.

use std::{convert::Infallible, future::pending, time::SystemTime};

use anyhow::Result;
use futures::{SinkExt, channel::mpsc};
use rayfleet_proto::{CheckupAnswer, CheckupQuestion, checkup_api_client::CheckupApiClient, well_known::Timestamp};
use tonic::transport::Channel;

use crate::{join::Role, process::describe};

pub fn timestamp(time: SystemTime) -> Timestamp {
    let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Timestamp {
        seconds: elapsed.as_secs().cast_signed(),
        nanos: elapsed.subsec_nanos().cast_signed(),
    }
}

/// For as long as the caller's own stream on `channel` lasts. A failure here is no reason to end that one.
pub async fn answer_forever<F: Future<Output = CheckupAnswer>>(
    channel: Channel,
    role: Role,
    check: impl Fn(CheckupQuestion) -> F,
) -> Infallible {
    if let Err(error) = answer(channel, role, check).await {
        tracing::debug!(cause = describe(&error), "no more checkups on this connection");
    }
    pending().await
}

async fn answer<F: Future<Output = CheckupAnswer>>(
    channel: Channel,
    role: Role,
    check: impl Fn(CheckupQuestion) -> F,
) -> Result<()> {
    let mut client = CheckupApiClient::new(channel);
    let (mut answers, outgoing) = mpsc::channel(0);
    let questions = match role {
        Role::Member => client.answer_as_agent(outgoing).await?,
        _ => client.answer_as_gateway(outgoing).await?,
    };
    let mut questions = questions.into_inner();
    while let Some(question) = questions.message().await? {
        let round = question.round;
        let answer = check(question).await;
        let time = Some(timestamp(SystemTime::now()));
        answers.send(CheckupAnswer { round, time, ..answer }).await?;
    }
    Ok(())
}
