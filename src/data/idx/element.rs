/// The number types of IDX. All are stored big-endian.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    U8,
    I8,
    I16,
    I32,
    F32,
    F64,
}

impl Element {
    pub fn from_code(code: u8) -> Option<Self> {
        Some(match code {
            0x08 => Self::U8,
            0x09 => Self::I8,
            0x0b => Self::I16,
            0x0c => Self::I32,
            0x0d => Self::F32,
            0x0e => Self::F64,
            _ => return None,
        })
    }

    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::I16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    pub fn is_integer(self) -> bool {
        !matches!(self, Self::F32 | Self::F64)
    }

    /// Appends the numbers in `bytes` to `out`. They pass through `f64`, which holds each type exactly.
    pub fn decode<T>(self, bytes: &[u8], out: &mut Vec<T>, convert: impl Fn(f64) -> T) {
        macro_rules! decode {
            ($type:ty) => {
                out.extend(
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&number| convert(<$type>::from_be_bytes(number).into())),
                )
            };
        }
        match self {
            Self::U8 => decode!(u8),
            Self::I8 => decode!(i8),
            Self::I16 => decode!(i16),
            Self::I32 => decode!(i32),
            Self::F32 => decode!(f32),
            Self::F64 => decode!(f64),
        }
    }
}
