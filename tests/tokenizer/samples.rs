//! Texts that reach the corners of the pre-tokenizers.

pub const PROSE: &str = "The ferry left at 6:45, and we'd counted 1234567 gulls by noon. \"They're early,\" \
    said O'Neill; \"IT'S the wind.\"\n\n    fn mainSail(x: &[u8]) -> i32 { x.len() as i32 ^ ~7 } // a/b\n\
    Über Nacht fror der Hafen zu. Паром ушёл рано. 渡轮早上出发了。フェリーは朝に出た。 배는 일찍 떠났다. \
    غادرت العبارة، नाव सुबह चली। 🚢👩‍👩‍👧\t \n";

/// Separated by `¦`.
const ATOMS: &str = " ¦ ¦ ¦  ¦     ¦\n¦\n¦\n\n\n¦\r\n¦\r¦\t¦\u{B}¦\u{C}¦\u{1C}¦\u{85}¦\u{A0}¦\u{1680}¦\u{2003}¦\
    \u{2028}¦\u{202F}¦\u{3000}¦\u{200B}¦\u{200D}¦\u{FEFF}¦\u{AD}¦\u{1}¦\u{7F}¦▁¦a¦the¦ the¦Ferry¦HTML¦camelCase¦\
    Z¦'s¦'S¦'t¦'re¦'RE¦'vE¦'ll¦'m¦'d¦'¦’s¦'ſ¦0¦42¦123¦1234567¦½¦²¦٣٤¦Ⅷ¦１２¦.¦,¦...¦!?¦/¦//¦\\¦$¦+¦<¦=¦>¦^¦~¦|¦`¦\
    _¦-¦(¦)¦[¦}¦\"¦#¦@¦€¦©¦→¦…¦“¦。¦、¦，¦！¦é¦É¦e\u{301}¦\u{308}¦ß¦İ¦ǅ¦ʰ¦µ¦Привет¦ΩΜέγα¦中¦文字¦𠀀¦㐀¦々¦かな¦カナー¦\
    한글¦مرحبا¦،¦שלום¦हिन्दी¦।¦ไทยน้ำ¦🙂¦👩‍👩‍👧¦🇫🇮¦❤️¦\u{FFFD}¦\u{E000}¦\u{378}¦\u{10D4A}¦<s>¦</s>¦<unk>¦\
    <|endoftext|>¦<|im_start|>¦<|im_end|>¦<|end|>¦<|user|>¦<think>¦<think>>¦k><¦<|¦<0x41>";

pub fn atoms() -> Vec<&'static str> {
    ATOMS.split('¦').collect()
}

/// Numbers below a bound, the same on every run.
pub fn dice(mut state: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    }
}

/// Mixed scripts, emoji, odd whitespace and special tokens in random order.
pub fn jumble(seed: u64, count: usize) -> String {
    let (atoms, mut roll) = (atoms(), dice(seed));
    (0..count).map(|_| atoms[roll(atoms.len())]).collect()
}
