//! The gateway's reasons.

use crate::Section;

pub const SECTIONS: &[Section] = &[];
