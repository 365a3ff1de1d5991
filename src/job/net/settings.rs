/// Declares the settings of layer types and initializers. A field without a default must be given.
macro_rules! settings {
    ($($name:ident { $($field:ident: $type:ty $(= $default:expr)?),* $(,)? })*) => {$(
        struct $name {
            $($field: $type,)*
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                #[serde(deny_unknown_fields)]
                struct Written {
                    $($field: Option<$type>,)*
                }
                let written = Written::deserialize(deserializer)?;
                Ok(Self {$(
                    $field: written.$field$(.or(Some($default)))?.ok_or_else(|| serde::de::Error::missing_field(stringify!($field)))?,
                )*})
            }
        }
    )*};
}
pub(super) use settings;
