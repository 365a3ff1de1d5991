use burn::nn::Initializer;

/// SINGA's initializers that shrink as a layer gets more inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the formulas name the fields")]
pub enum FanIn {
    /// `normal(mean, std) / √inputs`
    Gaussian { mean: f64, std: f64 },
    /// `uniform(low, high) · √(3 / inputs)`
    Uniform { low: f64, high: f64 },
    /// `uniform(low, high) / √(inputs + outputs)`, which is Glorot's for bounds of ±√6.
    UniformInOut { low: f64, high: f64 },
}

impl FanIn {
    /// Burn's initializer for a layer of this size. A convolution's inputs are its channels times
    /// its kernel's area.
    pub fn init(self, inputs: usize, outputs: usize) -> Initializer {
        let (inputs, outputs) = (inputs as f64, outputs as f64);
        let uniform = |low: f64, high: f64, scale: f64| Initializer::Uniform {
            min: low * scale,
            max: high * scale,
        };
        match self {
            Self::Gaussian { mean, std } => {
                Initializer::Normal { mean: mean / inputs.sqrt(), std: std / inputs.sqrt() }
            }
            Self::Uniform { low, high } => uniform(low, high, (3.0 / inputs).sqrt()),
            Self::UniformInOut { low, high } => {
                uniform(low, high, (inputs + outputs).sqrt().recip())
            }
        }
    }
}
