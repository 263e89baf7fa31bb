//! The member's reasons.

use crate::Section;

pub const SECTIONS: &[Section] = &[];
