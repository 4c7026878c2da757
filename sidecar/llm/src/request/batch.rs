//! Sizes the calls that a batch lists, model by model.

use headgate_crds::Tokenizer;

use super::json::Cursor;
use super::members::{Members, Unreadable};
use super::{Estimate, Request};
use crate::Route;

/// Where a batch may list its calls, and where each item may have its request.
const LISTS: [&str; 2] = ["requests", "batch.inputConfig.requests.requests"];
const REQUESTS: [&str; 3] = ["params", "request", "body"];

/// Models that one batch may name.
const MAX_MODELS: usize = 64;

/// The calls of a batch to one model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchPart {
    pub model: Option<String>,
    pub calls: u64,
    pub input: u64,
    pub longest_input: u64,
    /// The sum of the output caps.
    pub capped_output: u64,
    pub uncapped_choices: u64,
}

/// `model` is that of the calls which name none.
pub(super) fn read(
    route: &Route,
    model: Option<&str>,
    members: &Members<'_>,
) -> Result<Vec<BatchPart>, Unreadable> {
    for path in LISTS {
        if let Some(list) = members.get(path)?.filter(|list| list.starts_with('[')) {
            let (mut reader, mut added) = (Reader { route, model, parts: Vec::new() }, Ok(()));
            let listed = Cursor::new(list).items(|cursor| {
                let item = cursor.value()?;
                if added.is_ok() {
                    added = reader.add(item);
                }
                Ok(())
            });
            listed.map_err(|_| Unreadable::explain(list))?;
            return added.map(|()| reader.parts);
        }
    }
    Ok(Vec::new())
}

/// Takes one item at a time, since a batch may list 100,000.
struct Reader<'a> {
    route: &'a Route,
    model: Option<&'a str>,
    parts: Vec<BatchPart>,
}

impl Reader<'_> {
    fn add(&mut self, item: &str) -> Result<(), Unreadable> {
        let members = Members::read(item)?;
        let body =
            REQUESTS.iter().find_map(|key| members.get(key).transpose()).unwrap_or(Ok(item))?;
        let request = Request::read_one(self.route, body)?;
        let Estimate { input, max_output, .. } = request.estimate(Tokenizer::Fast);
        let (model, choices) = (request.call.model.or(self.model.map(Into::into)), request.choices);
        // Past `MAX_MODELS`, a call counts as one that names no model, which pays the highest
        // price.
        let position = |model: &_| self.parts.iter().position(|part| part.model == *model);
        let model =
            if position(&model).is_some() || self.parts.len() < MAX_MODELS { model } else { None };
        let position = position(&model).unwrap_or(self.parts.len());
        if position == self.parts.len() {
            self.parts.push(BatchPart { model, ..BatchPart::default() });
        }
        let part = &mut self.parts[position];
        part.calls += 1;
        part.input += input;
        part.longest_input = part.longest_input.max(input);
        match max_output {
            Some(cap) => {
                part.capped_output = part.capped_output.saturating_add(cap.saturating_mul(choices));
            }
            None => part.uncapped_choices = part.uncapped_choices.saturating_add(choices),
        }
        Ok(())
    }
}
