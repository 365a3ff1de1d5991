//! Layers that cut, join and rearrange. Axes count from the first after the batch.

use burn::tensor::Tensor;

use super::{Nothing, Size};
use crate::{
    comm::Failure,
    job::{
        Features, Layer, Pass, Registry,
        net::{settings::settings, value::floats},
    },
};

settings! {
    Slice { axis: usize = 0, parts: Size, part: usize }
    Concat { axis: usize = 0 }
    Reshape { shape: Vec<Size> }
}

/// Applies an expression to the tensors of all sources, which are of one kind.
macro_rules! together {
    ($inputs:expr, $tensors:ident => $body:expr) => {{
        fn all<T>(
            inputs: &[Features],
            each: fn(&Features) -> Result<T, Failure>,
        ) -> Result<Vec<T>, Failure> {
            inputs.iter().map(each).collect()
        }
        match $inputs[0] {
            Features::Sequences(_) => {
                all($inputs, Features::sequences).map(|$tensors| $body.into())
            }
            Features::Images(_) => all($inputs, Features::images).map(|$tensors| $body.into()),
            _ => all($inputs, Features::rows).map(|$tensors| $body.into()),
        }
    }};
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("identity", |Nothing {}, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(|inputs, _| Ok(inputs[0].clone())))
        })
        .layer("slice", |Slice { axis, parts: Size(parts), part }, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(move |inputs, pass| {
                check_unpadded(axis, pass)?;
                let size = inputs[0].shape().get(axis).copied().filter(|&size| size >= parts && part < parts);
                let size = size.ok_or_else(|| format!("{} has no `part` {part} of {parts} along `axis` {axis}", inputs[0]))?;
                let [start, end] = [part, part + 1].map(|part| part * size / parts);
                floats!(inputs[0], input => input.narrow(axis + 1, start, end - start))
            }))
        })
        .layer("concat", |Concat { axis }, _| {
            Ok(Layer::stateless(move |inputs, pass| {
                check_unpadded(axis, pass)?;
                check_alike(inputs, Some(axis))?;
                together!(inputs, tensors => Tensor::cat(tensors, axis + 1))
            }))
        })
        .layer("add", |Nothing {}, _| {
            Ok(Layer::stateless(|inputs, _| {
                check_alike(inputs, None)?;
                together!(inputs, tensors => tensors[1..].iter().cloned().fold(tensors[0].clone(), Tensor::add))
            }))
        })
        .layer("reshape", |Reshape { shape }, site| {
            let ([_], shape) = (site.inputs()?, shape.iter().map(|size| size.0).collect::<Vec<_>>());
            Ok(Layer::stateless(move |inputs, _| {
                let rows = inputs[0].rows()?;
                let [records, width] = rows.dims();
                let fits = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size)) == Some(width);
                match shape[..] {
                    [_] if fits => Ok(rows.into()),
                    [steps, width] if fits => Ok(rows.reshape([records, steps, width]).into()),
                    [channels, height, width] if fits => Ok(rows.reshape([records, channels, height, width]).into()),
                    _ => Err(format!("its `shape` needs one to three sizes whose product is {width}, for {}", inputs[0]).into()),
                }
            }))
        })
}

/// Along padded steps, a record's result would depend on the longest in its batch.
fn check_unpadded(axis: usize, pass: &Pass) -> Result<(), Failure> {
    match pass.streams.iter().flatten().find(|stream| axis == 0 && pass.is_padded(stream)) {
        Some(stream) => Err(format!(
            "its `axis` 0 is the steps of {stream:?}, whose sequences differ in length: \
             set `axis = 1` for their width, or give them one length"
        )
        .into()),
        None => Ok(()),
    }
}

fn check_alike(inputs: &[Features], but_for: Option<usize>) -> Result<(), Failure> {
    let others = |input: &Features| {
        let mut shape = input.shape();
        but_for
            .map_or(Some(0), |axis| (axis < shape.len()).then(|| shape.remove(axis)))
            .map(|_| shape)
    };
    let first = inputs.first().ok_or("it needs `sources`")?;
    match inputs.iter().find(|input| others(input).is_none() || others(input) != others(first)) {
        Some(other) => Err(format!("it cannot join {first} with {other}").into()),
        None => Ok(()),
    }
}
