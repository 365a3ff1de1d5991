//! Losses and metrics. Each passes its first source on.

use burn::tensor::{Int, Tensor, activation::log_softmax};

use super::Size;
use crate::{
    comm::Failure,
    job::{Features, Layer, Pass, Registry, Site, net::settings::settings},
    optim::Limit,
};

settings! {
    Classes { scale: f64 = 1.0, top: Size = Size(1) }
    Hits { top: Size = Size(1) }
    Distance { scale: f64 = 1.0 }
}

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .layer("softmax-loss", |Classes { scale, top }, site| {
            Limit::NotNegative.check("`scale`", scale)?;
            check_top(top, site)?;
            Ok(Layer::stateless(move |inputs, pass| {
                let labelled = Labelled::new(inputs)?;
                let likelihoods =
                    log_softmax(labelled.scores.clone(), 1).gather(1, labelled.labels.clone());
                pass.loss(labelled.mean(likelihoods) * -scale);
                labelled.report_hits(top, pass);
                Ok(inputs[0].clone())
            }))
        })
        .layer("accuracy", |Hits { top }, site| {
            check_top(top, site)?;
            Ok(Layer::stateless(move |inputs, pass| {
                Labelled::new(inputs)?.report_hits(top, pass);
                Ok(inputs[0].clone())
            }))
        })
        .layer("euclidean-loss", |Distance { scale }, site| {
            Limit::NotNegative.check("`scale`", scale)?;
            let [_, _] = site.inputs()?;
            Ok(Layer::stateless(move |inputs, pass| {
                let (guess, target) = (inputs[0].rows()?, inputs[1].rows()?);
                let [records, _] = guess.dims();
                if guess.dims() != target.dims() {
                    return Err(
                        format!("it cannot compare {} with {}", inputs[0], inputs[1]).into()
                    );
                }
                let errors = pass.fill_padding(1, guess - target, 0.0)?;
                pass.loss(errors.square().sum() * (scale / records as f64));
                Ok(inputs[0].clone())
            }))
        })
}

fn check_top(Size(top): Size, site: &Site) -> Result<(), Failure> {
    let classes = Labelled::new(site.inputs::<2>()?)?.scores.dims()[1];
    if top <= classes {
        Ok(())
    } else {
        Err(format!("its `top` is above its {classes} classes").into())
    }
}

/// A row for each record, or for each step of sequences.
struct Labelled {
    scores: Tensor<2>,
    labels: Tensor<2, Int>,
    /// For sequences: 1 for each row that is not padding.
    counts: Option<Tensor<2>>,
}

impl Labelled {
    fn new(inputs: &[Features]) -> Result<Self, Failure> {
        let (scores, ids) = (inputs[0].steps()?, inputs[1].ids()?);
        let ([rows, classes], steps, labels) = (scores.dims(), ids.dims()[1], ids.reshape([-1, 1]));
        if labels.dims()[0] != rows {
            return Err(format!(
                "it needs a label for each row of scores, and gets {} for {}",
                inputs[1], inputs[0]
            )
            .into());
        }
        super::sequence::check_ids(&labels, classes, steps > 1)?;
        let counts = (steps > 1).then(|| labels.clone().greater_equal_elem(0).float());
        Ok(Self { scores, labels: if steps > 1 { labels.clamp_min(0) } else { labels }, counts })
    }

    fn mean(&self, values: Tensor<2>) -> Tensor<1> {
        match self.counts.clone() {
            Some(counts) => (values * counts.clone()).sum() / counts.sum().clamp_min(1.0),
            None => values.mean(),
        }
    }

    fn report_hits(&self, Size(top): Size, pass: &mut Pass) {
        let best = best(self.scores.clone(), top);
        let hits = self
            .labels
            .clone()
            .without_autodiff()
            .expand(best.shape())
            .equal(best)
            .float()
            .sum_dim(1);
        let name = if top == 1 { "accuracy".into() } else { format!("top{top}_accuracy") };
        pass.score(&name, self.mean(hits));
    }
}

/// The indices of the `top` largest scores of each row, the largest first.
pub(super) fn best(scores: Tensor<2>, top: usize) -> Tensor<2, Int> {
    let scores = scores.without_autodiff();
    if top == 1 { scores.argmax(1) } else { scores.argsort_descending(1).narrow(1, 0, top) }
}
