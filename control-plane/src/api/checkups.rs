//! `CheckupApi`: puts a question to every agent or every gateway, and collects the answers.

use std::{collections::BTreeMap, future::ready, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use prost::Message;
use rayfleet_proto::{CheckupAnswer, CheckupQuestion, checkup_api_server::CheckupApi};
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Streaming};

use super::{Api, Reply, Stream, into_parts};
use crate::{
    clock,
    doctor::{Answers, Checkups, Received},
};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// A larger answer is ignored. A gateway's has a path to each member.
const MAX_AGENT_BYTES: usize = 64 << 10;
const MAX_GATEWAY_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct CheckupPeers {
    agents: Arc<Peers>,
    gateways: Arc<Peers>,
    /// The last round. It is held while one is under way.
    round: Mutex<u64>,
}

#[derive(Default)]
struct Peers {
    question: watch::Sender<CheckupQuestion>,
    answers: watch::Sender<Answers>,
}

impl Peers {
    async fn ask(&self, question: CheckupQuestion) -> Answers {
        self.answers.send_replace(Answers::new());
        let asked = self.question.receiver_count();
        self.question.send_replace(question);
        let mut answers = self.answers.subscribe();
        drop(timeout(ANSWER_WITHIN, answers.wait_for(|answers| answers.len() >= asked)).await);
        self.question.send_if_modified(|question| {
            *question = CheckupQuestion::default();
            false
        });
        self.answers.send_replace(Answers::new())
    }

    fn record(&self, peer: &str, answer: CheckupAnswer) {
        if answer.round > 0 && answer.round == self.question.borrow().round {
            let received = Received {
                answer,
                at: clock::now(),
            };
            self.answers
                .send_modify(|all| drop(all.insert(peer.to_owned(), received)));
        }
    }
}

impl CheckupPeers {
    /// Agents are asked first, since they know the addresses that gateways are to try.
    pub async fn ask_all(&self) -> Checkups {
        let mut round = self.round.lock().await;
        *round += 1;
        let question = |ingresses| CheckupQuestion {
            round: *round,
            ingresses,
        };
        let agents = self.agents.ask(question(BTreeMap::new())).await;
        let ingresses = agents
            .iter()
            .map(|(member, it)| (member.clone(), it.answer.ingress_address.clone()));
        let ingresses = ingresses.filter(|(_, address)| address.parse::<rayfleet_probe::Address>().is_ok());
        let gateways = self.gateways.ask(question(ingresses.collect())).await;
        Checkups { agents, gateways }
    }
}

impl Api {
    fn take_answers(
        &self,
        request: Request<Streaming<CheckupAnswer>>,
        is_agent: bool,
    ) -> Reply<Stream<CheckupQuestion>> {
        let (caller, incoming) = into_parts(request)?;
        let (peers, peer, max_bytes) = if is_agent {
            (self.checkups.agents.clone(), caller.name.clone(), MAX_AGENT_BYTES)
        } else {
            (
                self.checkups.gateways.clone(),
                caller.id.clone().unwrap_or_default(),
                MAX_GATEWAY_BYTES,
            )
        };
        let questions = WatchStream::from_changes(peers.question.subscribe()).map(Ok);
        let no_observations = incoming.try_filter_map(move |answer| {
            if answer.encoded_len() <= max_bytes {
                peers.record(&peer, answer);
            }
            ready(Ok(None))
        });
        self.duplex(&caller, questions, no_observations.boxed())
    }
}

#[tonic::async_trait]
impl CheckupApi for Api {
    type AnswerAsAgentStream = Stream<CheckupQuestion>;
    type AnswerAsGatewayStream = Stream<CheckupQuestion>;

    async fn answer_as_agent(&self, request: Request<Streaming<CheckupAnswer>>) -> Reply<Stream<CheckupQuestion>> {
        self.take_answers(request, true)
    }

    async fn answer_as_gateway(&self, request: Request<Streaming<CheckupAnswer>>) -> Reply<Stream<CheckupQuestion>> {
        self.take_answers(request, false)
    }
}
