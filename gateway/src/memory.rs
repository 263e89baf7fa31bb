//! Shares `--memory-limit` among the services.
//!
//! A service may use a multiple of what is still free. So one that is alone gets most of the limit, and however many
//! take all that they can, some is left for a service that uses little.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A large body. It stops sooner, which leaves the service a reserve.
    Upload,
    /// A held request, or a small body.
    Waiting,
}

impl Purpose {
    fn multiple_of_free(self) -> usize {
        match self {
            Self::Upload => 2,
            Self::Waiting => 4,
        }
    }
}

/// A count of bytes.
#[derive(Default)]
pub struct Usage(AtomicUsize);

impl Usage {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Returns the new count.
    fn add(&self, bytes: usize) -> usize {
        self.0.fetch_add(bytes, Ordering::Relaxed) + bytes
    }

    fn subtract(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Ordering::Relaxed);
    }
}

pub struct Memory {
    pub limit: usize,
    pub usage: Usage,
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            usage: Usage::default(),
        })
    }

    /// An empty reservation for the service with this usage.
    pub fn reservation(self: &Arc<Self>, service: &Arc<Usage>) -> Reservation {
        Reservation {
            memory: self.clone(),
            service: service.clone(),
            bytes: 0,
        }
    }
}

pub struct Reservation {
    memory: Arc<Memory>,
    service: Arc<Usage>,
    bytes: usize,
}

impl Reservation {
    /// Returns false, and stays as it is, if the service has had its share.
    pub fn grow(&mut self, bytes: usize, purpose: Purpose) -> bool {
        let free = self.memory.limit.saturating_sub(self.memory.usage.add(bytes));
        let fits = self.service.add(bytes) <= free * purpose.multiple_of_free();
        if fits {
            self.bytes += bytes;
        } else {
            self.give_back(bytes);
        }
        fits
    }

    /// Like [`Self::grow`], to a total. It never shrinks.
    pub fn grow_to(&mut self, bytes: usize, purpose: Purpose) -> bool {
        bytes <= self.bytes || self.grow(bytes - self.bytes, purpose)
    }

    /// Charges another service instead, whatever its share.
    pub fn move_to(&mut self, service: &Arc<Usage>) {
        self.service.subtract(self.bytes);
        self.service = service.clone();
        self.service.add(self.bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn release(&mut self) {
        if !self.is_empty() {
            self.give_back(self.bytes);
            self.bytes = 0;
        }
    }

    fn give_back(&self, bytes: usize) {
        self.memory.usage.subtract(bytes);
        self.service.subtract(bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(memory: &Arc<Memory>, service: &Arc<Usage>, purpose: Purpose) -> Reservation {
        let mut reservation = memory.reservation(service);
        while reservation.grow(10, purpose) {}
        reservation
    }

    #[test]
    fn uploads_leave_their_service_a_reserve_and_services_leave_each_other_a_share() {
        let memory = Memory::new(30_000);
        let services = [(); 3].map(|()| Arc::<Usage>::default());
        let uploads = take_all(&memory, &services[0], Purpose::Upload);
        assert_eq!(services[0].bytes(), 20_000);
        let held = services
            .each_ref()
            .map(|service| take_all(&memory, service, Purpose::Waiting));
        assert_eq!(services.each_ref().map(|service| service.bytes()), [24_000, 4800, 960]);
        drop((uploads, held));
        assert_eq!((memory.usage.bytes(), services[0].bytes()), (0, 0));
    }
}
