//! Turns the fleet's state, and what its agents and gateways say of themselves, into findings.

mod diagnosis;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use rayfleet_planner::Time;
use rayfleet_proto::{CheckupAnswer, DiagnoseResponse, Finding, MemberPath, well_known::Timestamp};
use rayfleet_reasons::Reason;
use rayfleet_startup::{VERSION, certificates, process::describe};

pub use self::diagnosis::Diagnosis;
use crate::{core::FleetData, query};

const MAX_FINDINGS: usize = 2000;
const MAX_MESSAGE_CHARS: usize = 400;
/// An answer's way to the control plane takes less.
const TOLERATED_SKEW: Duration = Duration::from_secs(5);
const EXPIRES_SOON: Duration = Duration::from_secs(14 * 24 * 3600);
const FILLING_PERCENT: u64 = 80;
const CONTROL_PLANE: &str = "control-plane";
const FLEET: &str = "fleet";

/// How this replica of the control plane was started.
pub struct Setup {
    pub is_on_etcd: bool,
    pub tls_dir: Option<PathBuf>,
}

pub struct Received {
    pub answer: CheckupAnswer,
    pub at: Time,
}

/// By the member's name, or the gateway replica's id.
pub type Answers = BTreeMap<String, Received>;

pub struct Checkups {
    pub agents: Answers,
    pub gateways: Answers,
}

struct Findings {
    now: Time,
    list: Vec<(String, Diagnosis)>,
}

pub fn diagnose(data: &FleetData, checkups: &Checkups, setup: &Setup, unprotected: u32, now: Time) -> DiagnoseResponse {
    let mut findings = Findings { now, list: Vec::new() };
    for (name, member) in data.members.iter() {
        let answer = checkups.agents.get(&**name);
        findings.check_peer(
            &format!("member/{name}"),
            member.is_live(),
            &member.agent_version,
            answer,
        );
    }
    for gateway in query::gateways(data).gateways {
        let replica = if gateway.replica.is_empty() {
            format!("{:.12}", gateway.id)
        } else {
            gateway.replica
        };
        let (is_live, answer) = (data.gateways.is_live(&gateway.id), checkups.gateways.get(&gateway.id));
        findings.check_peer(
            &format!("gateway/{}/{replica}", gateway.name),
            is_live,
            &gateway.version,
            answer,
        );
    }
    findings.check_control_plane(data, setup);
    findings.check_tokens(data);
    findings.check_fleet(data, unprotected);
    findings.into_response()
}

fn time_of(timestamp: &Timestamp) -> Time {
    let millis = timestamp
        .seconds
        .saturating_mul(1000)
        .saturating_add(i64::from(timestamp.nanos) / 1_000_000);
    Time(millis.try_into().unwrap_or(0))
}

impl Findings {
    fn add(&mut self, subject: &str, diagnosis: Diagnosis) {
        self.list.push((subject.to_owned(), diagnosis));
    }

    fn check_peer(&mut self, subject: &str, is_live: bool, version: &str, received: Option<&Received>) {
        if !is_live {
            return self.add(subject, Diagnosis::Silent);
        }
        if version != VERSION {
            self.add(
                subject,
                Diagnosis::VersionDiffers {
                    version: version.to_owned(),
                },
            );
        }
        let Some(Received { answer, at }) = received else {
            let cause = "it did not answer in time".to_owned();
            return self.add(subject, Diagnosis::NotChecked { cause });
        };
        let answer = answer.clone();
        let own_time = answer.time.as_ref().map_or(*at, time_of);
        let by = Duration::from_secs(own_time.0.abs_diff(at.0).saturating_add(500) / 1000);
        let skew = (by >= TOLERATED_SKEW).then_some(Diagnosis::ClockSkewed {
            by,
            is_ahead: own_time > *at,
        });
        let found = (skew.into_iter())
            .chain(answer.errors.into_iter().map(|cause| Diagnosis::NotChecked { cause }))
            .chain(
                answer
                    .missing_rights
                    .into_iter()
                    .map(|right| Diagnosis::MissingRight { right }),
            )
            .chain(
                answer
                    .missing_definitions
                    .into_iter()
                    .map(|what| Diagnosis::MissingDefinition { what }),
            )
            .chain(answer.paths.into_iter().map(of_path));
        found.for_each(|diagnosis| self.add(subject, diagnosis));
        for (file, expiry) in answer.certificates {
            self.check_expiry(subject, file, &expiry);
        }
    }

    fn check_expiry(&mut self, subject: &str, what: String, expiry: &Timestamp) {
        let left = Duration::from_secs(time_of(expiry).0.saturating_sub(self.now.0).div_ceil(3_600_000) * 3600);
        if left <= EXPIRES_SOON {
            self.add(subject, Diagnosis::Expiring { what, left });
        }
    }

    fn check_control_plane(&mut self, data: &FleetData, setup: &Setup) {
        if let Some(expiry) = certificates::expiry(data.root.authority.certificate.as_bytes()) {
            self.check_expiry(CONTROL_PLANE, "the CA".to_owned(), &expiry);
        }
        match setup.tls_dir.as_deref().map(certificates::expiries) {
            Some(Ok(all)) => all
                .into_iter()
                .for_each(|(file, expiry)| self.check_expiry(CONTROL_PLANE, file, &expiry)),
            Some(Err(error)) => self.add(
                CONTROL_PLANE,
                Diagnosis::NotChecked {
                    cause: describe(&error),
                },
            ),
            None => {}
        }
        let percent = data.usage.total_bytes().saturating_mul(100) / data.tenants.total_bytes().max(1);
        if percent >= FILLING_PERCENT {
            self.add(CONTROL_PLANE, Diagnosis::StoreFilling { percent });
        }
        if !setup.is_on_etcd {
            let what = "it has one replica, and its store is one file; replicas need --etcd".to_owned();
            self.add(CONTROL_PLANE, Diagnosis::SinglePointOfFailure { what });
        }
    }

    /// A token that was made to last only days is meant to expire.
    fn check_tokens(&mut self, data: &FleetData) {
        for token in data.credentials.list(self.now) {
            if let Some((created, expiry)) = token.create_time.zip(token.expire_time)
                && time_of(&created) + 2 * EXPIRES_SOON < time_of(&expiry)
            {
                let what = format!("the token {:.12}", token.id);
                self.check_expiry(&format!("{}/{}", token.role, token.name), what, &expiry);
            }
        }
    }

    fn check_fleet(&mut self, data: &FleetData, unprotected: u32) {
        let members = data.members.iter().filter(|(_, member)| member.is_live()).count();
        let single_points = [
            (members == 1).then(|| "only one member is ready".to_owned()),
            (data.gateways.live_count() == 1).then(|| "only one gateway replica is ready".to_owned()),
            (data.gateways.only_host()).map(|member| format!("every gateway replica runs in {member}")),
        ];
        for what in single_points.into_iter().flatten() {
            self.add(FLEET, Diagnosis::SinglePointOfFailure { what });
        }
        if unprotected > 0 {
            self.add(FLEET, Diagnosis::Unprotected { services: unprotected });
        }
        if data.fleet.is_frozen {
            self.add(FLEET, Diagnosis::Frozen);
        }
    }

    fn into_response(mut self) -> DiagnoseResponse {
        self.list.sort_by_key(|(_, diagnosis)| diagnosis.severity());
        let omitted = self.list.len().saturating_sub(MAX_FINDINGS);
        let findings = self
            .list
            .into_iter()
            .take(MAX_FINDINGS)
            .map(|(subject, diagnosis)| Finding {
                severity: format!("{:?}", diagnosis.severity()),
                subject,
                reason: diagnosis.name().to_owned(),
                message: format!("{:.MAX_MESSAGE_CHARS$}", diagnosis.to_string()),
                action: diagnosis.action().to_owned(),
            });
        DiagnoseResponse {
            findings: findings.collect(),
            omitted: omitted.try_into().unwrap_or(u32::MAX),
        }
    }
}

fn of_path(
    MemberPath {
        member,
        address,
        round_trip_micros,
        error,
    }: MemberPath,
) -> Diagnosis {
    if error.is_empty() {
        let round_trip = Duration::from_micros(round_trip_micros);
        Diagnosis::PathOpen {
            member,
            address,
            round_trip,
        }
    } else {
        Diagnosis::PathBlocked {
            member,
            address,
            cause: error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::convert::timestamp;

    const NOW: Time = Time(1_800_000_000_000);

    fn found(answer: CheckupAnswer) -> Vec<String> {
        let mut findings = Findings {
            now: NOW,
            list: Vec::new(),
        };
        findings.check_peer("member/east", true, VERSION, Some(&Received { answer, at: NOW }));
        let findings = findings.into_response().findings.into_iter();
        findings.map(|it| format!("{}: {}", it.severity, it.message)).collect()
    }

    #[test]
    fn a_clock_is_judged_by_its_distance_in_either_direction() {
        let at = |time| {
            found(CheckupAnswer {
                time: Some(time),
                ..CheckupAnswer::default()
            })
        };
        assert!(at(timestamp(Time(NOW.0 - 4000))).is_empty());
        assert_eq!(
            at(timestamp(Time(NOW.0 - 6000))),
            ["Warning: its clock is 6s behind the control plane's"]
        );
        assert_eq!(
            at(timestamp(Time(NOW.0 + 89_900))),
            ["Error: its clock is 1m 30s ahead of the control plane's"]
        );
        for seconds in [i64::MIN, i64::MAX] {
            assert_eq!(
                at(Timestamp {
                    seconds,
                    nanos: i32::MAX
                })
                .len(),
                1
            );
        }
    }

    #[test]
    fn an_expired_certificate_comes_before_one_that_will_be() {
        let in_days = |days: u64| timestamp(Time(NOW.0 + days * 86_400_000));
        let certificates = [("a", 2), ("b", 0), ("c", 15)].map(|(file, days)| (file.to_owned(), in_days(days)));
        let answer = CheckupAnswer {
            certificates: certificates.into(),
            ..CheckupAnswer::default()
        };
        assert_eq!(found(answer), ["Error: b has expired", "Warning: a expires in 2days"]);
    }
}
