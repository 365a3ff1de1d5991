//! Generates travel requests, in which only the word before a city tells its tag.

use std::{
    fmt::Write,
    fs, io,
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// "from", "to" and "via" are the first words, and the tags after 0 are those of their cities.
const PREPOSITIONS: usize = 3;
const CITIES: usize = 40;
const FILLERS: usize = 160;
pub const WORDS: usize = PREPOSITIONS + CITIES + FILLERS;
pub const TAGS: usize = 1 + PREPOSITIONS;

/// Writes a file of CNTK Text Format into `folder`.
pub fn write(folder: &Path, seed: u64, sentences: usize) -> io::Result<PathBuf> {
    let (mut text, mut draws) = (String::new(), 0_u64);
    let mut draw = |choices: usize| {
        draws += 1;
        (xxh3_64_with_seed(&draws.to_le_bytes(), seed) % choices as u64) as usize
    };
    for sentence in 0..sentences {
        for _phrase in 0..2 + draw(6) {
            let words = match draw(2 * PREPOSITIONS) {
                role @ ..PREPOSITIONS => vec![(role, 0), (PREPOSITIONS + draw(CITIES), 1 + role)],
                _ => vec![(PREPOSITIONS + CITIES + draw(FILLERS), 0)],
            };
            for (word, tag) in words {
                writeln!(text, "{sentence} |S0 {word}:1 |S1 {tag}:1").map_err(io::Error::other)?;
            }
        }
    }
    let path = folder.join(format!("requests-{seed}.ctf"));
    fs::write(&path, text).map(|()| path)
}
