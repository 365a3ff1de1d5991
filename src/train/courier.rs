//! Carries validation outputs to rank 0, whose metrics then see every record.

use std::any::Any;

use burn::{
    tensor::{Device, Tensor, TensorData},
    train::{
        ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput,
    },
};

/// The tensors of an output, in the order of its fields.
pub(super) type Parcel = Vec<Option<TensorData>>;

pub(super) struct Courier<Output> {
    pub pack: fn(Output) -> Parcel,
    pub unpack: fn(Parcel, &Device) -> Option<Output>,
}

macro_rules! courier {
    ($output:ident { $($field:ident),* } $(optional $optional:ident)?) => {
        &Courier::<$output> {
            pack: |output| vec![$(Some(output.$field.into_data())),* $(, output.$optional.map(Tensor::into_data))?],
            unpack: |parcel, device| {
                let mut parts = parcel.into_iter().map(|part| part.map(|data| (data.dtype(), data)));
                Some($output {
                    $($field: parts.next()?.map(|(dtype, data)| Tensor::from_data(data, (device, dtype)))?,)*
                    $($optional: parts.next()?.map(|(dtype, data)| Tensor::from_data(data, (device, dtype))),)?
                })
            },
        }
    };
}

impl<Output: 'static> Courier<Output> {
    /// There is one for each of Burn's own output types. Nothing is known about the inside of others.
    pub fn find() -> Option<&'static Self> {
        let all: [&'static dyn Any; 4] = [
            courier!(ClassificationOutput { loss, output, targets }),
            courier!(MultiLabelClassificationOutput { loss, output, targets }),
            courier!(RegressionOutput { loss, output, targets }),
            courier!(SequenceOutput { loss, logits, targets } optional predictions),
        ];
        all.into_iter().find_map(|courier| courier.downcast_ref())
    }
}
