use crate::comm::WorkerError;

/// Why batch-norm statistics could not be recomputed. A layer is named by its path in the model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BatchNormError {
    /// The loader is empty, or `max_samples` is 0.
    #[error("there is no data to compute batch-norm statistics from")]
    NoData,
    /// The forward function ran none of the layers.
    #[error(
        "the forward function reached no batch-norm layer: call the model and batch that it is given"
    )]
    NotReached,
    /// The data or the weights hold a NaN or an infinity.
    #[error("the statistics of batch-norm layer `{0}` are not finite")]
    NotFinite(String),
    /// Burn shows only the blend of a layer's runs, from which their statistics cannot be had.
    #[error(
        "batch-norm layer `{0}` runs twice in a forward pass: leave one use out of the forward function, or freeze it"
    )]
    UsedTwice(String),
    /// Layer by layer, there is none to begin with.
    #[error("batch-norm layer `{0}` runs both before and after another: use `Passes::Single`")]
    Unordered(String),
    /// A layer ran, but kept nothing of its input.
    #[error(
        "batch-norm layer `{0}` cannot be measured, because its momentum is 0 or too small for its type, its input is not on the batch's \
         device, or its batches have no weight: freeze it to keep its statistics"
    )]
    Unmeasurable(String),
    /// A worker could not start, could not read its data, or panicked.
    #[error(transparent)]
    Worker(#[from] WorkerError),
}
