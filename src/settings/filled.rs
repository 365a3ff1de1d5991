//! Reads configs as people write them. Burn's `Config` derive wants every field, and passes over
//! keys that it does not know.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeSeed, Error, MapAccess, Visitor},
    forward_to_deserialize_any,
};
use serde_json::{Map, Value, json};

/// What a config has where a file says nothing.
pub(crate) trait Defaults: Serialize {
    /// The keys that a file must have all the same.
    const REQUIRED: &[&str] = &[];

    fn defaults() -> Self;
}

/// Implements [`Defaults`] by `new`.
macro_rules! defaults {
    ($($config:ty),*) => {$(
        impl $crate::settings::Defaults for $config {
            fn defaults() -> Self {
                Self::new()
            }
        }
    )*};
}
pub(crate) use defaults;

/// Reads a config whose keys may be left out, but not misspelt.
pub(crate) fn filled<'de, D: Deserializer<'de>, T: Defaults + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let Value::Object(mut missing) = json!(T::defaults()) else {
        return T::deserialize(deserializer);
    };
    missing.retain(|key, _| !T::REQUIRED.contains(&key.as_str()));
    T::deserialize(Filling { inner: deserializer, missing, fields: &[] })
}

/// As [`filled`], for a field that may be absent.
pub(crate) fn filled_option<'de, D: Deserializer<'de>, T: Defaults + Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(Option::<Filled<T>>::deserialize(deserializer)?.map(|config| config.0))
}

/// As [`filled`], for a list.
pub(crate) fn filled_list<'de, D: Deserializer<'de>, T: Defaults + Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    Ok(Vec::<Filled<T>>::deserialize(deserializer)?.into_iter().map(|config| config.0).collect())
}

#[derive(Deserialize)]
#[serde(transparent, bound = "T: Defaults + Deserialize<'de>")]
struct Filled<T>(#[serde(deserialize_with = "filled")] T);

/// Wraps in turn a struct's deserializer, its visitor and its keys.
struct Filling<T> {
    inner: T,
    missing: Map<String, Value>,
    fields: &'static [&'static str],
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Filling<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(Filling { inner: visitor, missing: self.missing, fields })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Filling<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a table with any of {}", self.fields.join(", "))
    }

    fn visit_map<A: MapAccess<'de>>(self, written: A) -> Result<V::Value, A::Error> {
        let Self { inner: visitor, missing, fields } = self;
        let entries = Entries { written: Some(written), default: Value::Null };
        visitor.visit_map(Filling { inner: entries, missing, fields })
    }
}

struct Entries<A> {
    /// `None` once only defaults are left.
    written: Option<A>,
    /// That of the last key.
    default: Value,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Filling<Entries<A>> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let written = self.inner.written.as_mut().map(|map| map.next_key_seed(Known(self.fields)));
        let written = written.transpose()?.flatten();
        if written.is_none() {
            self.inner.written = None;
        }
        let Some(key) = written.or_else(|| self.missing.keys().next().cloned()) else {
            return Ok(None);
        };
        self.inner.default = self.missing.remove(&key).unwrap_or_default();
        seed.deserialize(Value::String(key)).map(Some).map_err(Error::custom)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        match (&mut self.inner.written, self.inner.default.take()) {
            (None, default) => seed.deserialize(default).map_err(Error::custom),
            (Some(map), Value::Object(missing)) if missing.contains_key("nanos") => {
                map.next_value_seed(Seconds(seed))
            }
            (Some(map), _) => map.next_value_seed(seed),
        }
    }
}

/// Refuses an unknown key while it is being read, so that the error has its line.
struct Known(&'static [&'static str]);

impl<'de> DeserializeSeed<'de> for Known {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        let key = String::deserialize(deserializer)?;
        if self.0.contains(&key.as_str()) {
            Ok(key)
        } else {
            Err(Error::unknown_field(&key, self.0))
        }
    }
}

/// Reads a `Duration` from whole seconds too.
struct Seconds<S>(S);

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Seconds<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        let duration = match Value::deserialize(deserializer)? {
            whole @ Value::Object(_) => whole,
            seconds => json!({ "secs": seconds, "nanos": 0 }),
        };
        self.0.deserialize(duration).map_err(Error::custom)
    }
}
