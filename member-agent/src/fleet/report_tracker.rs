//! What the control plane has asked for, and what it has been told of that.

use std::{collections::BTreeMap, mem};

use rayfleet_resources::names::ObjectKey;

pub struct ReportTracker<Instruction, Report> {
    /// Each instruction, with the latest report on it.
    instructions: BTreeMap<ObjectKey, (Instruction, Option<Report>)>,
    unsent: BTreeMap<ObjectKey, Report>,
}

impl<Instruction: Clone + PartialEq, Report: Clone + PartialEq> ReportTracker<Instruction, Report> {
    pub fn new() -> Self {
        Self {
            instructions: BTreeMap::new(),
            unsent: BTreeMap::new(),
        }
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.instructions.keys().cloned().collect()
    }

    pub fn instruction(&self, key: &ObjectKey) -> Option<Instruction> {
        self.instructions.get(key).map(|(instruction, _)| instruction.clone())
    }

    /// An unsent report about an earlier instruction is dropped.
    pub fn insert(&mut self, key: ObjectKey, instruction: Instruction) {
        self.unsent.remove(&key);
        self.instructions.insert(key, (instruction, None));
    }

    /// The last report about the instruction is still sent.
    pub fn remove(&mut self, key: &ObjectKey) {
        self.instructions.remove(key);
    }

    /// Queues `report`, and returns true, if it has changed and `instruction` is still the current one.
    pub fn report(&mut self, key: &ObjectKey, instruction: &Instruction, report: Report) -> bool {
        let is_new = |(newest, latest): &&mut (Instruction, Option<Report>)| {
            newest == instruction && latest.as_ref() != Some(&report)
        };
        let Some((_, latest)) = self.instructions.get_mut(key).filter(is_new) else {
            return false;
        };
        self.unsent.insert(key.clone(), latest.insert(report).clone());
        true
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        mem::take(&mut self.unsent).into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_report_about_the_current_instruction_is_sent() {
        let mut tracker = ReportTracker::new();
        let key = ObjectKey::new("ml", "chat");
        tracker.insert(key.clone(), 1);
        assert_eq!(
            [tracker.report(&key, &1, "up"), tracker.report(&key, &1, "up")],
            [true, false]
        );
        tracker.insert(key.clone(), 2);
        assert!(!tracker.report(&key, &1, "down") && tracker.take_reports().is_empty());
        assert!(tracker.report(&key, &2, "up"));
        tracker.remove(&key);
        assert_eq!((tracker.take_reports(), tracker.instruction(&key)), (vec!["up"], None));
    }
}
