//! Reasons: the CamelCase words in conditions, events, headers and metrics that users' programs match on.
//!
//! Each is a variant of an enum that [`reasons!`] declares. Its name on the wire is spelled out there, so renaming a
//! variant cannot change the API. `docs/reasons.md` is generated from the same declarations.

pub mod gateway;
pub mod member;
pub mod status;

pub trait Reason {
    /// One for each variant.
    const ROWS: &'static [Row];

    /// The word that users see.
    fn name(&self) -> &'static str;
}

/// A reason's row in the reference page.
pub struct Row {
    pub name: &'static str,
    pub meaning: &'static str,
    /// What the user should do about it.
    pub action: &'static str,
}

/// One table of the reference page.
pub struct Section {
    pub title: &'static str,
    /// Says where users meet these reasons.
    pub introduction: &'static str,
    pub rows: &'static [Row],
}

/// Declares an enum of reasons. A variant's doc comment is its meaning in the reference page, and its name
/// is a string literal or a constant.
/// An enum without fields also gets `ALL` and `from_name`.
///
/// ```
/// use rayfleet_reasons::{Reason, reasons};
///
/// reasons! {
///     pub enum Rejection {
///         /// The member's nodes cannot hold the pods.
///         #[action = "Add nodes."]
///         Full { member: String } = "NoRoom",
///     }
/// }
///
/// assert_eq!(Rejection::Full { member: "east".into() }.name(), "NoRoom");
/// ```
#[macro_export]
macro_rules! reasons {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $type:ident {
            $(
                $(#[doc = $meaning:literal])+
                #[action = $action:literal]
                $(#[$variant_attribute:meta])*
                $variant:ident $({ $($fields:tt)* })? = $name:tt,
            )+
        }
    ) => {
        $(#[$attribute])*
        $visibility enum $type {
            $(
                $(#[doc = $meaning])+
                $(#[$variant_attribute])*
                $variant $({ $($fields)* })?,
            )+
        }

        impl $crate::Reason for $type {
            const ROWS: &'static [$crate::Row] =
                &[$($crate::Row { name: $name, meaning: concat!($($meaning),+), action: $action }),+];

            fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)+
                }
            }
        }

        $crate::lookup!($type: $($variant $({ $($fields)* })? = $name,)+);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! lookup {
    ($type:ident: $($variant:ident = $name:tt,)+) => {
        impl $type {
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// `None` for a word that this release does not know.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
    ($type:ident: $($with_fields:tt)+) => {};
}
