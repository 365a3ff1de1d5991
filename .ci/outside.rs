// What a user brings to the README's snippet: a model, and two files.

use burn::{nn, prelude::*, train::ClassificationOutput, train::TrainOutput};

#[derive(Module, Debug)]
struct Classifier {
    norm: nn::BatchNorm,
    linear: nn::Linear,
}

impl InferenceStep for Classifier {
    type Input = SequenceBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: SequenceBatch) -> ClassificationOutput {
        let (features, labels) = (batch.rows("features").unwrap(), batch.labels("label").unwrap());
        let scores = self.linear.forward(self.norm.forward(features));
        let loss = nn::loss::CrossEntropyLossConfig::new().init(&scores.device());
        ClassificationOutput::new(loss.forward(scores.clone(), labels.clone()), scores, labels)
    }
}

impl TrainStep for Classifier {
    type Input = SequenceBatch;
    type Output = ClassificationOutput;

    fn step(&self, batch: SequenceBatch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The class is whether the first feature, from 0 to 99, is 50 or more.
    let line = |row: usize| format!("{},{},{}\n", row % 100 / 50, row % 100, row % 7);
    std::fs::write("train.csv", (0..4000).map(line).collect::<String>())?;
    std::fs::write("test.csv", (0..100).map(line).collect::<String>())?;

    let device = burn_convoy::open_device("default")?;
    let linear = nn::LinearConfig::new(2, 2).with_initializer(nn::Initializer::Zeros);
    let training = device.clone().autodiff();
    let norm = nn::BatchNormConfig::new(2).init(&training);
    let model = train(Classifier { norm, linear: linear.init(&training) })?;

    let ends = Tensor::<2>::from_data([[10.0, 3.0], [90.0, 3.0]], &device);
    let classes = model.linear.forward(model.norm.forward(ends)).argmax(1).into_data();
    let mean: f32 = model.norm.running_mean.value().narrow(0, 0, 1).into_scalar();
    println!("classes {classes}, mean {mean}");
    assert!(classes.iter::<i64>().eq([0, 1]) && (mean - 49.5).abs() < 1e-3);
    Ok(())
}
