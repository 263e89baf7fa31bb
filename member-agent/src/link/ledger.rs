//! What the control plane has asked for, and what it has been told of that.

use std::{collections::BTreeMap, mem};

use rayfleet_resources::names::ObjectKey;

pub struct Ledger<Order, Report> {
    /// With the latest report on each.
    orders: BTreeMap<ObjectKey, (Order, Option<Report>)>,
    unsent: BTreeMap<ObjectKey, Report>,
}

impl<Order: Clone + PartialEq, Report: Clone + PartialEq> Ledger<Order, Report> {
    pub fn new() -> Self {
        Self { orders: BTreeMap::new(), unsent: BTreeMap::new() }
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.orders.keys().cloned().collect()
    }

    pub fn order(&self, key: &ObjectKey) -> Option<Order> {
        self.orders.get(key).map(|(order, _)| order.clone())
    }

    /// What was found about an earlier order is not sent any more.
    pub fn enter(&mut self, key: ObjectKey, order: Order) {
        self.unsent.remove(&key);
        self.orders.insert(key, (order, None));
    }

    /// Its last report is still sent.
    pub fn close(&mut self, key: &ObjectKey) {
        self.orders.remove(key);
    }

    /// Returns whether it is news, about an order that still stands.
    pub fn report(&mut self, key: &ObjectKey, order: &Order, report: Report) -> bool {
        let is_news = |(newest, told): &&mut (Order, Option<Report>)| newest == order && told.as_ref() != Some(&report);
        let Some((_, told)) = self.orders.get_mut(key).filter(is_news) else { return false };
        self.unsent.insert(key.clone(), told.insert(report).clone());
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
    fn only_news_about_the_standing_order_is_sent() {
        let (mut ledger, key) = (Ledger::new(), ObjectKey::new("ml", "chat"));
        ledger.enter(key.clone(), 1);
        assert_eq!([ledger.report(&key, &1, "up"), ledger.report(&key, &1, "up")], [true, false]);
        ledger.enter(key.clone(), 2);
        assert!(!ledger.report(&key, &1, "down") && ledger.take_reports().is_empty());
        assert!(ledger.report(&key, &2, "up"));
        ledger.close(&key);
        assert_eq!((ledger.take_reports(), ledger.order(&key)), (vec!["up"], None));
    }
}
