//! Reads one field from a JSON or form body.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// Calls `found` with each value that an app might take for the field.
///
/// Apps differ on repeated names, on their case, and on whether they heed `Content-Type`, so the
/// body is read both ways and every candidate is reported.
pub(crate) fn field(body: &[u8], name: &str, found: &mut impl FnMut(String)) {
    let mut report = |value: &str| found(canonical(value));
    let text = String::from_utf8_lossy(body);
    json_field(text.trim_start_matches('\u{feff}'), name, &mut report);
    form_field(body, name).for_each(|value| report(&value));
}

pub(crate) fn canonical(value: &str) -> String {
    value.trim().to_lowercase()
}

/// The values of a parameter in a query string or a form.
pub(crate) fn form_field<'a>(form: &'a [u8], name: &str) -> impl Iterator<Item = Cow<'a, str>> {
    form_urlencoded::parse(form)
        .filter(move |(found, _)| found.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

fn json_field(json: &str, name: &str, found: &mut dyn FnMut(&str)) {
    // What was found before a syntax error still counts: the app may be as lenient.
    let _ = serde_json::Deserializer::from_str(json).deserialize_map(Search { name, found });
}

struct Search<'a> {
    name: &'a str,
    found: &'a mut dyn FnMut(&str),
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key.eq_ignore_ascii_case(self.name) {
                let value = map.next_value::<&RawValue>()?.get();
                match serde_json::from_str::<String>(value) {
                    Ok(text) => (self.found)(&text),
                    Err(_) if serde_json::from_str::<serde_json::Number>(value).is_ok() => {
                        (self.found)(value)
                    }
                    Err(_) => {}
                }
            } else if let Some((_, inner)) =
                self.name.split_once('.').filter(|(outer, _)| key.eq_ignore_ascii_case(outer))
            {
                json_field(map.next_value::<&RawValue>()?.get(), inner, self.found);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
