use super::Value;

/// One step of an element-wise update that keeps `N` values of state, zero at first, for each weight.
///
/// Written once, it runs on SIMD lanes and threads, on sparse rows, and as tensor operations.
///
/// ```
/// use burn_convoy::optim::{Formula, Rule, UpdaterConfig, Value};
///
/// #[derive(Clone, Copy)]
/// struct Lion {
///     rate: f64,
/// }
///
/// impl Formula<1> for Lion {
///     #[inline(always)]
///     fn apply<V: Value>(self, weight: V, grad: V, [mean]: [V; 1]) -> (V, [V; 1]) {
///         let direction = mean.clone().blend(0.9, grad.clone()).signed_unit();
///         (weight - direction.times(self.rate), [mean.blend(0.99, grad)])
///     }
/// }
///
/// let updater = UpdaterConfig::new(Rule::custom("lion", |_step, rate| Lion { rate })).init()?;
/// # Ok::<(), burn_convoy::optim::UpdaterError>(())
/// ```
pub trait Formula<const N: usize>: Copy + Send + Sync + 'static {
    /// The new weight and state. Mark it `#[inline(always)]`, or the CPU kernel is not vectorized.
    fn apply<V: Value>(self, weight: V, grad: V, state: [V; N]) -> (V, [V; N]);

    /// What it does without a gradient, which decides how fast idle rows of a
    /// [`SparseEmbedding`](super::SparseEmbedding) are caught up. The default is always right.
    fn idle(self) -> Idle {
        Idle::Unknown
    }
}

/// How a [`Formula`] behaves on a zero gradient.
///
/// Only the first value of state may then move the weight. Each number here is the share of that
/// movement which is left after one more step, and 0 if the weight rests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Idle {
    /// Each missed step is replayed.
    Unknown,
    /// It is linear in weight, gradient and state, so missed steps are one matrix product.
    Linear(f64),
    /// It is linear in weight and state while the gradient is zero.
    Coasting(f64),
    /// It is linear once the first value of state has died away. Steps until then are replayed.
    Fading(f64),
}
