//! Which range of keys to ask etcd for next.
//!
//! etcd walks a whole range to count it, however small the limit. To ask for all the rest each time would take time in
//! the square of the store's size. So a range ends with the prefix that the last page's keys shared, and widens once
//! that is used up.

use std::ops::Range;

pub const PAGE_KEYS: u16 = 100;

pub struct Pages {
    /// Every key before this has been read.
    start: Vec<u8>,
    /// How many bytes of `start` the keys of the next page share.
    shared: usize,
    folder_length: usize,
}

impl Pages {
    pub fn under(folder: &str) -> Self {
        Self {
            start: folder.into(),
            shared: folder.len(),
            folder_length: folder.len(),
        }
    }

    pub fn range(&self) -> Range<Vec<u8>> {
        self.start.clone()..[&self.start[..self.shared], &[0xff]].concat()
    }

    /// Takes what that range gave, and whether it has more. `None` once the whole folder has been read.
    pub fn after(mut self, keys: &[&[u8]], has_more: bool) -> Option<Self> {
        if let Some((first, last)) = keys.first().zip(keys.last()) {
            self.start = [last, &[0][..]].concat();
            if has_more {
                self.shared = first.iter().zip(*last).take_while(|(a, b)| a == b).count();
                return Some(self);
            }
        }
        (self.shared > self.folder_length).then(|| Self {
            shared: self.shared - 1,
            ..self
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Also returns how many keys etcd would have walked.
    fn read(stored: &BTreeSet<Vec<u8>>, folder: &str) -> (Vec<Vec<u8>>, usize) {
        let (mut found, mut walked, mut next) = (Vec::new(), 0, Some(Pages::under(folder)));
        while let Some(pages) = next {
            let in_range: Vec<_> = stored.range(pages.range()).map(Vec::as_slice).collect();
            let keys = &in_range[..in_range.len().min(PAGE_KEYS.into())];
            found.extend(keys.iter().map(|key| key.to_vec()));
            walked += in_range.len();
            next = pages.after(keys, keys.len() < in_range.len());
        }
        (found, walked)
    }

    fn store(services: usize) -> BTreeSet<Vec<u8>> {
        let keys = (0..services).flat_map(|index| {
            let name = format!("tëam{}/s{index}", index % 3);
            [
                format!("/a/services/{name}"),
                format!("/a/revisions/{name}/1"),
                format!("/a/revisions/{name}/10"),
            ]
        });
        keys.map(String::into_bytes).collect()
    }

    #[test]
    fn every_key_of_the_folder_is_read_once_and_no_other() {
        for services in (0..450).chain([3000]) {
            let (own, mut all) = (store(services), store(services));
            all.extend(["/a", "/a.", "/a0", "/b/services/s1"].map(Vec::from));
            assert_eq!(read(&all, "/a/").0, Vec::from_iter(own), "with {services} services");
        }
    }

    #[test]
    fn each_key_of_a_large_store_is_walked_only_a_few_times() {
        let stored = store(20_000);
        let times = read(&stored, "/a/").1 / stored.len();
        assert!(times < 30, "{times} times");
    }
}
