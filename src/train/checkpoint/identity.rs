//! What makes a run the same run.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::Module;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    optim::Updater,
    params::{host_device, listings, outline},
    sync::LocalSgdConfig,
};

/// More would bury the message.
const DIFFERENCES_SHOWN: usize = 5;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Identity(BTreeMap<String, Value>);

impl Identity {
    pub fn new(replica: &impl Module, updater: &Updater, config: &LocalSgdConfig) -> Self {
        let mut model: BTreeMap<_, _> = outline(replica)
            .into_iter()
            .map(|(path, (_, shape))| (path, format!("{:?}", &shape[..])))
            .collect();
        for listing in listings(replica) {
            let role = format!(" {:?}", listing.role).to_lowercase();
            model.entry(listing.path).and_modify(|text| text.push_str(&role));
        }
        Self::default()
            .with("model", model)
            .with("optimizer", updater.description(&host_device(replica)))
            .with("sync method", config.method.name())
    }

    pub fn with(mut self, what: &str, value: impl Serialize) -> Self {
        self.0.insert(what.into(), json!(value));
        self
    }

    /// Null if it is not there.
    pub fn get(&self, what: &str) -> &Value {
        self.0.get(what).unwrap_or(&Value::Null)
    }

    pub fn differences(&self, saved: &Self) -> Vec<String> {
        let mut found = Vec::new();
        compare("the", &json!(saved), &json!(self), &mut found);
        if found.len() > DIFFERENCES_SHOWN {
            let more = found.drain(DIFFERENCES_SHOWN..).len();
            found.push(format!("{more} more"));
        }
        found
    }
}

fn compare(name: &str, was: &Value, is: &Value, found: &mut Vec<String>) {
    match (was, is) {
        // An enum has one key, and shows its change best as a whole.
        (Value::Object(old), Value::Object(new))
            if old.len().max(new.len()) > 1 || old.keys().eq(new.keys()) =>
        {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                compare(&format!("{name} {}", key.escape_debug()), &was[key], &is[key], found);
            }
        }
        _ if is_same(was, is) => {}
        _ => {
            let shown =
                |value: &Value| if value.is_null() { "absent".into() } else { value.to_string() };
            found.push(format!("{name} was {}, and is {}", shown(was), shown(is)));
        }
    }
}

/// Processors round the trial steps of an optimizer differently.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len()
                && one.iter().zip(other).all(|(one, other)| is_same(one, other))
        }
        _ if one.is_f64() => one
            .as_f64()
            .zip(other.as_f64())
            .is_some_and(|(one, other)| (one - other).abs() <= 1e-5 * one.abs()),
        _ => one == other,
    }
}
