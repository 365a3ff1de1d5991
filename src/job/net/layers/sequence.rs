//! Layers for ids and sequences.

use burn::{
    nn::{EmbeddingConfig, Gru, GruConfig},
    tensor::{Int, Tensor, TensorData},
};

use super::{Size, loss::best};
use crate::{
    comm::Failure,
    job::{
        Features, Layer, Pass, Registry,
        net::{build::MAX_ELEMENTS, settings::settings},
    },
    optim::SparseEmbedding,
};

settings! {
    Table { ids: Size, units: Size, sparse: bool = false }
    OneHot { ids: Size }
    Top { top: Size = Size(1) }
    Recurrent { units: Size, bias: bool = true }
    Last { stream: String }
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("embedding", |Table { ids: Size(count), units, sparse }, site| {
            let [_] = site.inputs()?;
            if count * units.0 > MAX_ELEMENTS {
                return Err("`ids` times `units` is at most 2^30".into());
            }
            let table = EmbeddingConfig::new(count, units.0).init(site.device);
            Ok(if sparse {
                Layer::new(SparseEmbedding::from(table), move |table, inputs, _| {
                    Ok(table.forward(ids(&inputs[0], count)?).into())
                })
            } else {
                Layer::new(table, move |table, inputs, _| {
                    Ok(table.forward(ids(&inputs[0], count)?).into())
                })
            })
        })
        .layer("one-hot", |OneHot { ids: Size(count) }, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(move |inputs, _| {
                Ok(ids(&inputs[0], count)?.one_hot::<3>(count).float().into())
            }))
        })
        .layer("top", |Top { top: Size(top) }, site| {
            let [input] = site.inputs()?;
            if input.steps()?.dims()[1] < top {
                return Err(format!("its `top` is above the width of {input}").into());
            }
            Ok(Layer::stateless(move |inputs, pass| {
                pass.steps_per_step = top;
                Ok(best(inputs[0].steps()?, top)
                    .reshape([pass.batch.sequences().len() as i64, -1])
                    .into())
            }))
        })
        .layer("gru", |Recurrent { units, bias }, site| {
            let [input] = site.inputs()?;
            Ok(Layer::new(
                GruConfig::new(input.sequences()?.dims()[2], units.0, bias).init(site.device),
                recur,
            ))
        })
        .layer("last", |Last { stream }, site| {
            let [_] = site.inputs()?;
            Ok(Layer::stateless(move |inputs, pass| {
                let sequences = inputs[0].sequences()?;
                let [records, steps, width] = sequences.dims();
                let lengths = pass
                    .batch
                    .sequences()
                    .iter()
                    .map(|sequence| Ok(sequence.samples(&stream)?.clamp(1, steps) as i64 - 1));
                let lasts =
                    TensorData::new(lengths.collect::<Result<_, Failure>>()?, [records, 1, 1]);
                let lasts = Tensor::<3, Int>::from_data(lasts, &sequences.device())
                    .expand([records, 1, width]);
                Ok(sequences.gather(1, lasts).reshape([records, width]).into())
            }))
        })
}

/// With padding as id 0.
fn ids(input: &Features, count: usize) -> Result<Tensor<2, Int>, Failure> {
    let ids = input.ids()?;
    check_ids(&ids, count, true).map(|()| ids.clamp_min(0))
}

/// A GPU would read past the table without a word.
pub(super) fn check_ids(
    ids: &Tensor<2, Int>,
    count: usize,
    may_be_padded: bool,
) -> Result<(), Failure> {
    match ids
        .to_data()
        .iter::<i64>()
        .find(|id| !(-i64::from(may_be_padded)..count as i64).contains(id))
    {
        Some(id) => Err(format!("it has the ids 0 to {}, and gets {id}", count - 1).into()),
        None => Ok(()),
    }
}

fn recur(gru: &Gru, inputs: &[Features], pass: &mut Pass) -> Result<Features, Failure> {
    let (sequences, Pass { mode, carry, layer, batch, .. }) = (inputs[0].sequences()?, &*pass);
    let mut state = mode
        .carries
        .then(|| carry.take(layer, batch, gru.d_hidden, &sequences.device()))
        .transpose()?;
    let mut outputs = Vec::new();
    for stretch in
        sequences.clone().split(mode.unroll.unwrap_or(usize::MAX).min(sequences.dims()[1]), 1)
    {
        let output = gru.forward(stretch, state);
        state = Some(output.clone().without_autodiff().slice_dim(1, -1).squeeze_dim(1));
        outputs.push(output);
    }
    if let Some(state) = state.filter(|_| mode.carries) {
        carry.put(layer, batch, state)?;
    }
    Ok(Tensor::cat(outputs, 1).into())
}
