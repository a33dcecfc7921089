//! A whole calibration: sampling, the survey and the layout, each block in turn, and the measurement.

use std::hash::{DefaultHasher, Hash, Hasher};

use bnb::adapter::Adapter;
use bnb::checkpoint::Checkpoint;
use bnb::convert::{ChosenCodes, Companions, Conversion, FineTune, Layout, Warning, Work};
use bnb::family::Decoder;
use bnb::{Config4bit, Device, FloatTensor, Precision, QuantType, Quantization, Queue, Weight};

use super::block::BlockJob;
use super::gradients::SavedGradients;
use super::groups::groups;
use super::layout::{self, Chooser};
use super::samples::{self, LENGTH, Samples};
use super::sensitivity::Sensitivities;
use super::streams::{Streams, Trio, packs_of};
use super::survey::survey;
use super::{BITS, CalibrateOptions, Kl, Phase};
use crate::model::{DecoderLayer, Loader, describe_stored};
use crate::text::{Chat, Tokenizer};
use crate::train::Data;
use crate::{Error, HeadFormat, LanguageModel, Model, ModelOptions, Result, memory};

const MAX_TOKENS: usize = 1 << 22;
const WARNINGS: &str = "warnings";

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub input: &'a Checkpoint,
    pub conversion: &'a Conversion<'a>,
    pub device: &'a Device,
    pub config: Config4bit,
    pub options: &'a CalibrateOptions,
    pub fine_tune: Option<FineTune<'a>>,
}

pub struct Calibrated {
    pub codes: ChosenCodes,
    pub kl: Kl,
    pub warnings: Vec<Warning>,
}

/// What is settled before the first block. The survey's gradients are on disk by then.
struct Plan {
    samples: Samples,
    layout: Layout,
}

/// What the blocks of one run share.
struct Run<'a> {
    /// The model without its blocks.
    ends: &'a Model,
    queue: Queue,
    streams: Streams,
    layout: Layout,
    work: Work,
    warnings: Vec<Warning>,
}

impl Job<'_> {
    pub fn run(&self, progress: &mut dyn FnMut(Phase, usize, usize)) -> Result<Calibrated> {
        let Self { input, device, options, .. } = *self;
        if !(LENGTH..=MAX_TOKENS).contains(&self.tokens()) {
            return Err(Error::Argument("calibration takes from 256 to 4194304 tokens"));
        }
        if options.bits.is_some_and(|bits| !BITS.contains(&bits)) {
            return Err(Error::Argument("calibration takes from 4.13 to 8 bits for each weight"));
        }
        let decoder = describe_stored(input)?;
        let files = Companions::new(input.dir(), self.adapter())?;
        let tokenizer = Tokenizer::read(&files)?;
        let mut chat = Chat::read(&files)?;
        // Today's date would change the bytes.
        chat.now =
            chrono::DateTime::from_timestamp(1_750_000_000, 0).unwrap_or_default().fixed_offset();
        let users_text = self.users_text(&decoder, &tokenizer, &chat)?;
        let tokens = self.tokens() + users_text.iter().map(Vec::len).sum::<usize>();
        let bytes = working_bytes(&decoder, tokens);
        memory::claim(device, bytes, || format!("calibrating on {tokens} tokens"), || Ok(()))?;

        let work = self.conversion.work(&self.settings(&users_text, &chat))?;
        let Plan { samples, layout } = match Plan::load(&decoder, &work, &users_text) {
            Some(plan) => plan,
            None => self.plan(&self.plain_model(tokenizer, chat)?, users_text, &work, progress)?,
        };
        let ends =
            Model::load_ends(&Loader::new(input, &decoder, device, None), options.precision)?;
        for tokens in samples.taught.iter().chain(&samples.held_out) {
            ends.check_tokens(tokens)?;
        }

        let mut queue = device.queue();
        queue.reserve(bytes)?;
        let streams = Streams::new(&ends, &mut queue, &samples)?;
        let mut run = Run { ends: &ends, queue, streams, layout, work, warnings: Vec::new() };
        self.quantize_blocks(&mut run, progress)?;
        let kl = self.measure(&mut run)?;
        let lost = || Error::Data("the finished blocks were removed while calibration ran".into());
        let mut codes = run.work.codes(decoder.layers.len()).ok_or_else(lost)?;
        codes.layout = Some(run.layout);
        Ok(Calibrated { codes, kl, warnings: run.warnings })
    }

    /// Has the plainly quantized `llm` write the samples, surveys them, and chooses the layout.
    fn plan(
        &self,
        llm: &LanguageModel,
        users_text: Vec<Vec<u32>>,
        work: &Work,
        progress: &mut dyn FnMut(Phase, usize, usize),
    ) -> Result<Plan> {
        let seed = self.options.seed;
        let chooser = self.chooser(&llm.model)?;
        let mut samples = match Samples::load(work) {
            Some(samples) => samples,
            None => {
                let mut report = |done, total| progress(Phase::Sampling, done, total);
                let samples = Samples::write(llm, self.tokens(), seed, &mut report)?;
                samples.save(work)?;
                samples
            }
        };
        samples.taught.extend(users_text);
        for tokens in &samples.taught {
            llm.model.check_tokens(tokens)?;
        }

        let mut report = |done, total| progress(Phase::Measuring, done, total);
        let mut sensitivities = Sensitivities::default();
        let wanted = chooser.is_some().then_some(&mut sensitivities);
        survey(llm, &samples.taught, seed, SavedGradients(work), wanted, &mut report)?;
        let layout = match chooser {
            Some(chooser) => {
                chooser.choose(&mut self.device.queue(), self.conversion, sensitivities)?
            }
            None => {
                // The conversion has left in float what it may of the options' layout.
                let mut layout = self.options.quantize.layout.clone();
                layout.in_float.clear();
                layout
            }
        };
        layout::save(&layout, work)?;
        Ok(Plan { samples, layout })
    }

    /// What chooses the layout, unless the options or a quantized input have settled it.
    fn chooser(&self, model: &Model) -> Result<Option<Chooser<'_>>> {
        let is_float = self.input.quantization().is_none();
        let Some(bits) = self.options.bits.filter(|_| is_float) else { return Ok(None) };
        let groups = groups(model, self.conversion);
        Chooser::new(self.input, groups, bits, self.config.double_quant).map(Some)
    }

    /// Sequences from the user's data, if there is any.
    fn users_text(
        &self,
        decoder: &Decoder,
        tokenizer: &Tokenizer,
        chat: &Chat,
    ) -> Result<Vec<Vec<u32>>> {
        let Some(path) = &self.options.data else { return Ok(Vec::new()) };
        let length = LENGTH.min(decoder.context_length);
        samples::choose(
            Data::read(path)?,
            tokenizer,
            chat,
            length,
            self.tokens(),
            self.options.seed,
        )
    }

    /// Quantizes the blocks that no earlier run has finished, and saves the work after each.
    fn quantize_blocks(
        &self,
        run: &mut Run<'_>,
        progress: &mut dyn FnMut(Phase, usize, usize),
    ) -> Result<()> {
        let first = run.streams.restore(&run.queue, &run.work)?;
        let blocks = run.ends.decoder().layers.len();
        if first > 0 {
            tracing::info!("Resuming after block {first} of {blocks}");
            run.warnings.extend((0..first).flat_map(|index| load_warnings(&run.work, index)));
        }
        for index in first..blocks {
            progress(Phase::Calibrating, index - first, blocks - first);
            let earlier = run.warnings.len();
            self.quantize_block(run, index)?;
            save_warnings(&run.work, index, &run.warnings[earlier..])?;
            run.streams.save(&run.queue, &run.work, index + 1)?;
        }
        progress(Phase::Calibrating, blocks - first, blocks - first);
        Ok(())
    }

    /// The divergences on the held-out text, with the head as it will be written.
    fn measure(&self, run: &mut Run<'_>) -> Result<Kl> {
        let mut written = run.ends.clone();
        let head = run.ends.decoder().scope().head();
        if self.conversion.quantizes(head) {
            run.warnings.push(Warning::uncalibrated(head, "it is outside the blocks"));
            let mut loader = Loader::new(self.input, run.ends.decoder(), self.device, None);
            loader
                .replaced
                .insert(head.into(), self.plain(head, run.layout.config(head, self.config))?);
            written = Model::load_ends(&loader, self.options.precision)?;
        }
        let baseline = if self.fine_tune.is_some() { run.ends } else { &written };
        let ends = Trio { teacher: run.ends, student: &written, baseline };
        run.streams.divergences(&mut run.queue, &ends)
    }

    /// All that the result depends on, beside the input and the format.
    fn settings(&self, users_text: &[Vec<u32>], chat: &Chat) -> String {
        let CalibrateOptions { seed, precision, bits, .. } = self.options;
        let tokens = self.tokens();
        let mut hasher = DefaultHasher::new();
        (users_text, chat.prompt(None, "").ok()).hash(&mut hasher);
        for (module, layer) in self.adapter().iter().flat_map(|adapter| &adapter.layers) {
            let values = [layer.a(), layer.b(), &[layer.scale()]].concat();
            (module, bytemuck::cast_slice::<_, u32>(&values)).hash(&mut hasher);
        }
        let trained_over = self.trained_over();
        format!("{tokens} {seed} {precision:?} {bits:?} {trained_over:?} {}", hasher.finish())
    }

    /// How many tokens the model writes.
    fn tokens(&self) -> usize {
        let sizes =
            self.input.tensors().iter().map(|tensor| tensor.shape.iter().product::<usize>());
        self.options.tokens.unwrap_or_else(|| default_tokens(sizes.sum()))
    }

    fn trained_over(&self) -> Option<Quantization> {
        self.fine_tune.and_then(|fine_tune| fine_tune.quantization)
    }

    fn float_experts(&self) -> bool {
        self.fine_tune.is_some_and(|fine_tune| fine_tune.float_experts)
    }

    fn adapter(&self) -> Option<&Adapter> {
        self.fine_tune.map(|fine_tune| fine_tune.adapter)
    }

    /// The model that writes and surveys. Quantized, it needs less memory and is faster.
    fn plain_model(&self, tokenizer: Tokenizer, chat: Chat) -> Result<LanguageModel> {
        let is_float = self.input.quantization().is_none();
        let plain = Quantization::FourBit(Config4bit::new(QuantType::Nf4));
        let quantization = is_float.then(|| self.trained_over().unwrap_or(plain));
        let options = ModelOptions {
            quantization,
            float_experts: self.float_experts(),
            // Neither the samples nor the moments of a gradient need many digits.
            precision: match self.options.precision {
                Precision::Fast => Precision::Fastest,
                asked => asked,
            },
            fastest_answers: false,
            head: HeadFormat::Int8,
            repack: true,
        };
        let model = Model::load(self.input, self.device, &options)?;
        let mut llm = LanguageModel::new(model, tokenizer, chat);
        if let Some(adapter) = self.adapter() {
            llm.set_lora(adapter)?;
        }
        Ok(llm)
    }

    /// The tensor `name`, rounded without calibration.
    fn plain(&self, name: &str, config: Config4bit) -> Result<Weight> {
        let format = Quantization::FourBit(config);
        let tensor = self.input.tensor(name)?;
        if self.fine_tune.is_none() && !tensor.is_mxfp4() {
            return Ok(self.input.weight(name, self.device, Some(format))?);
        }
        let shape = &self.input.converted_shape(tensor);
        Ok(Weight::quantize(self.device, &self.conversion.floats(name)?, shape, format)?)
    }

    /// The tensor `name` in floats, with any adapter's change in it.
    fn tuned(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        Ok(FloatTensor::new(self.device, &self.conversion.floats(name)?, shape)?.into())
    }

    fn quantize_block(&self, run: &mut Run<'_>, index: usize) -> Result<()> {
        let Self { input, conversion, device, config, .. } = *self;
        let decoder = run.ends.decoder();
        let loader = |format| {
            let mut loader = Loader::new(input, decoder, device, format);
            loader.float_experts = self.float_experts();
            loader
        };
        let mut teacher = loader(self.trained_over());
        let mut student = loader(None);
        // The baseline is plain rounding. With an adapter, it is the model without that.
        let mut baseline = loader(self.trained_over());
        let scope = decoder.scope().layer(index);
        let tensors = input.tensors().iter().filter(|tensor| scope.contains(&tensor.name));
        for tensor in tensors {
            let name = &tensor.name;
            let shape = &input.converted_shape(tensor);
            let stays_in_float = !conversion.quantizes(name) || run.layout.in_float.contains(name);
            if stays_in_float && conversion.rewrites(name) {
                student.replaced.insert(name.clone(), self.tuned(name, shape)?);
            }
            if conversion.changes(name) {
                teacher.replaced.insert(name.clone(), self.tuned(name, shape)?);
            } else if self.fine_tune.is_none() && conversion.quantizes(name) {
                baseline.replaced.insert(name.clone(), self.plain(name, config)?);
            }
        }
        let teacher = DecoderLayer::load(&teacher, index)?;
        let baseline = DecoderLayer::load(&baseline, index)?;

        // A merged model's fine-tune needs the same care as that of an adapter that is added now.
        let merged_adapter = input.merged_adapter()?;
        let mut job = BlockJob {
            conversion,
            config,
            layout: &run.layout,
            gradients: SavedGradients(&run.work),
            ends: run.ends,
            queue: &mut run.queue,
            index,
            teacher: &teacher,
            student,
            adapter: self.adapter().or(merged_adapter.as_ref()),
            chosen: Vec::new(),
            warnings: &mut run.warnings,
        };
        let student = job.run(&mut run.streams.taught)?;
        run.work.save_codes(index, &job.chosen)?;
        let blocks = Trio { teacher: &teacher, student: &student, baseline: &baseline };
        run.streams.advance_held_out(run.ends, &mut run.queue, &blocks)
    }
}

impl Plan {
    /// What an interrupted run saved, if it is all there.
    fn load(decoder: &Decoder, work: &Work, users_text: &[Vec<u32>]) -> Option<Self> {
        let mut samples = Samples::load(work)?;
        samples.taught.extend_from_slice(users_text);
        let packs = packs_of(decoder, &samples.taught).len();
        let layout = layout::load(work)?;
        SavedGradients(work).are_complete(packs).then_some(Self { samples, layout })
    }
}

/// More text always helps a little, and a small model can afford it.
fn default_tokens(parameters: usize) -> usize {
    match parameters {
        ..250_000_000 => 32_768,
        250_000_000..750_000_000 => 24_576,
        _ => 12_288,
    }
}

/// Two streams, a sublayer's goals and inner rows, and a Hessian with its factor.
fn working_bytes(decoder: &Decoder, tokens: usize) -> usize {
    let widest = decoder.modules().map(|module| module.inputs).max().unwrap_or(0);
    size_of::<f32>() * (tokens * (3 * decoder.hidden_size + widest) + 2 * widest * widest)
}

fn save_warnings(work: &Work, block: usize, warnings: &[Warning]) -> Result<()> {
    let texts = warnings.iter().flat_map(|warning| match warning {
        Warning::Uncalibrated { tensor, reason, .. } => vec![tensor, reason],
        _ => Vec::new(),
    });
    let texts: Vec<_> = texts.collect();
    let lens: Vec<_> = texts.iter().map(|text| text.len()).collect();
    Ok(work.save(&format!("{WARNINGS}-{block}"), block, &lens, |index| {
        Ok(texts[index].clone().into_bytes())
    })?)
}

fn load_warnings(work: &Work, block: usize) -> Vec<Warning> {
    let texts = work.load::<u8>(&format!("{WARNINGS}-{block}")).unwrap_or_default().1;
    let warning = |pair: &[Vec<u8>; 2]| {
        Warning::uncalibrated(
            &String::from_utf8_lossy(&pair[0]),
            &String::from_utf8_lossy(&pair[1]),
        )
    };
    texts.as_chunks().0.iter().map(warning).collect()
}
