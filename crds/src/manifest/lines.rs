//! Finds the line on which a field stands.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

pub(super) type Place = Spanned<Children>;

/// The children of a node, each with its line, under its field name or its index.
#[derive(Default)]
pub(super) struct Children(Vec<(String, u64, Children)>);

/// The line of `path`, such as `spec.limits[0].per`, or of as much of it as is there.
pub(super) fn find(document: &Place, path: &str) -> u64 {
    let (mut line, mut node) = (document.referenced.line(), &document.value);
    for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        let Some((_, child_line, child)) = node.0.iter().find(|(name, ..)| name == step) else {
            break;
        };
        (line, node) = (*child_line, child);
    }
    line
}

impl<'de> Deserialize<'de> for Children {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Children::default())
    }
}

macro_rules! scalars_have_no_children {
    ($($visit:ident($($type:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Children {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, child)) = map.next_entry::<Spanned<String>, Children>()? {
            self.0.push((name.value, name.referenced.line(), child));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Place>()? {
            self.0.push((self.0.len().to_string(), item.referenced.line(), item.value));
        }
        Ok(self)
    }

    scalars_have_no_children!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}
