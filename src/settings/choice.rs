//! Things that are chosen by name: `"adam"`, or with settings `{ adam = { beta_1 = 0.8 } }`.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{
        DeserializeOwned, DeserializeSeed, Error, IntoDeserializer, MapAccess, Visitor,
        value::{self, MapAccessDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::json;

/// A name in a [`Registry`](crate::job::Registry), and the settings for what it names.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub(crate) name: String,
    pub(crate) settings: toml::Table,
}

impl Choice {
    /// With all settings at their defaults.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), settings: toml::Table::new() }
    }

    /// With one more setting.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<toml::Value>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    pub(crate) fn read<C: DeserializeOwned>(&self) -> Result<C, toml::de::Error> {
        self.settings.clone().try_into()
    }
}

impl Serialize for Choice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([(&self.name, &self.settings)])
    }
}

impl<'de> Deserialize<'de> for Choice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ByName(PhantomData))
    }
}

impl Variants for Choice {
    const OTHER: Option<fn(Choice) -> Self> = Some(|choice| choice);

    fn tagged<'de, D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(Error::custom("no name is built in"))
    }
}

/// An enum of the built-in choices.
pub(crate) trait Variants: Sized {
    /// The variant for any other name, if a registry may have it.
    const OTHER: Option<fn(Choice) -> Self>;

    fn tagged<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;

    /// Serde tells them only to a deserializer.
    fn names() -> &'static [&'static str] {
        let mut names = &[][..];
        drop(Self::tagged(Names(&mut names)));
        names
    }
}

struct Names<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for Names<'_> {
    type Error = value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, value::Error> {
        Err(Error::custom("only the names are wanted"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, value::Error> {
        *self.0 = names;
        self.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

pub(crate) struct ByName<T>(pub PhantomData<T>);

impl<'de, T: Variants> Visitor<'de> for ByName<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name, or a table that has the name as its one key")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<T, E> {
        match T::OTHER.filter(|_| !T::names().contains(&name)) {
            Some(other) => Ok(other(Choice::new(name))),
            None => T::tagged(json!(name))
                .or_else(|_| T::tagged(json!({ name: {} })))
                .map_err(E::custom),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<T, A::Error> {
        let name: String = map.next_key()?.ok_or_else(|| Error::invalid_length(0, &self))?;
        let variant = match T::OTHER.filter(|_| !T::names().contains(&&*name)) {
            Some(other) => other(Choice { name, settings: map.next_value()? }),
            None => T::tagged(MapAccessDeserializer::new(Begun(&name, &mut map)))?,
        };
        match map.next_key::<String>()? {
            Some(other) => Err(Error::custom(format!("`{other}` is a second choice: keep one"))),
            None => Ok(variant),
        }
    }
}

/// An entry whose key has been read.
struct Begun<'a, A>(&'a str, &'a mut A);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Begun<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        seed.deserialize(self.0.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.1.next_value_seed(seed)
    }
}

/// Implements Serde's traits by [`ByName`], for an enum that derives them with `remote = "Self"`.
/// It skips the variant for `other` names, whose content converts from and to a [`Choice`].
macro_rules! variants_by_name {
    ($choice:ty $(, other: $other:ident)?) => {
        impl $crate::settings::Variants for $choice {
            const OTHER: Option<fn($crate::settings::Choice) -> Self> =
                $crate::settings::variants_by_name!(@other $($other)?);

            fn tagged<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::deserialize(deserializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $choice {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::settings::ByName(std::marker::PhantomData))
            }
        }

        impl serde::Serialize for $choice {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $(if let Self::$other(choice) = self {
                    return serde::Serialize::serialize(choice, serializer);
                })?
                Self::serialize(self, serializer)
            }
        }
    };
    (@other) => { None };
    (@other $other:ident) => { Some(|choice| Self::$other(choice.into())) };
}
pub(crate) use variants_by_name;
