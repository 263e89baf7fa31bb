//! The example's reports on drills and failovers.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, until};
use serde_json::Value;

use super::{
    example::NAME,
    objects::{items, text},
};

/// Waits until the newest drill or failover has ended.
pub async fn last_report(fleet: &Fleet) -> Result<Value> {
    until("the report is complete", 60, async || {
        let reports = fleet.json(&["get", "drills", NAME]).await?;
        let last = items(&reports["items"])?.last().context("there is no report")?;
        ensure!(last["result"] != "Running", "{last}");
        Ok(last.clone())
    })
    .await
}

pub fn step_names(report: &Value) -> Result<Vec<&str>> {
    let steps = items(&report["steps"])?;
    Ok(steps.iter().map(|step| text(&step["name"])).collect())
}

/// The report must say that west has taken over from east, that no request failed, and that some were `resent` or `held`.
pub async fn expect_failover_report(fleet: &Fleet, some_were: &str) -> Result<()> {
    let report = last_report(fleet).await?;
    let summary = ["kind", "lostMember", "result", "message"].map(|field| text(&report[field]));
    assert_eq!(summary, ["Failover", "east", "Completed", "west took over"]);
    assert!(
        step_names(&report)?.ends_with(&["Start", "Takeover", "Hold"]),
        "{report}"
    );
    let requests = &report["requests"];
    assert!(
        requests[some_were].as_u64() > Some(0) && requests["failed"] == 0,
        "{report}"
    );
    print!("[reported: {requests}] ");
    Ok(())
}
