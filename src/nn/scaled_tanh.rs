use burn::tensor::Tensor;

/// `1.7159 · tanh(2x/3)`, which takes ±1 to ±1 (LeCun et al., 1998).
pub fn scaled_tanh<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    (input * (2.0 / 3.0)).tanh() * 1.715_904_7
}
