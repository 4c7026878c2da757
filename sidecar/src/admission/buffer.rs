//! The memory of a body that is read ahead.
//!
//! The allocator keeps freed memory and scatters small allocations over it, so a burst of long
//! prompts would stay resident for as long as their replies stream. A long body has a mapping of
//! its own, which goes back to the system as soon as the body has been sent. A mapping costs
//! fresh pages each time, so the heap serves for as long as few bodies are held.

use memmap2::{MmapMut, MmapOptions};

const MIN_MAPPED_BYTES: usize = 64 << 10;

/// While all bodies together take no more than this, one of known length goes on the heap.
const MAX_HEAP_BYTES: usize = 8 << 20;

pub(super) enum Buffer {
    Heap(Vec<u8>),
    /// A mapping and the length in use. Its untouched pages take no memory.
    Mapped(MmapMut, usize),
}

impl Buffer {
    /// Takes memory only as it is filled.
    pub(super) fn with_capacity(bytes: usize) -> Self {
        Self::new(bytes, &mut MmapOptions::new())
    }

    /// Takes all its memory at once, which costs much less than a fault for each page. `held` is the
    /// size of all bodies in memory, this one included.
    pub(super) fn resident(bytes: usize, held: usize) -> Self {
        match held {
            ..=MAX_HEAP_BYTES => Self::Heap(Vec::with_capacity(bytes)),
            _ => Self::new(bytes, MmapOptions::new().populate()),
        }
    }

    fn new(bytes: usize, options: &mut MmapOptions) -> Self {
        match (bytes >= MIN_MAPPED_BYTES).then(|| options.len(bytes).map_anon()) {
            Some(Ok(mapping)) => Self::Mapped(mapping, 0),
            _ => Self::Heap(Vec::with_capacity(bytes)),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.as_ref().len()
    }

    pub(super) fn push(&mut self, data: &[u8]) {
        let end = self.len() + data.len();
        match self {
            Self::Heap(bytes) if end <= bytes.capacity().max(MIN_MAPPED_BYTES) => {
                bytes.extend_from_slice(data);
            }
            Self::Mapped(mapping, length) if end <= mapping.len() => {
                mapping[*length..end].copy_from_slice(data);
                *length = end;
            }
            _ => {
                let mut larger = Self::with_capacity(2 * end);
                larger.push(self.as_ref());
                larger.push(data);
                *self = larger;
            }
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(mapping, length) => &mapping[..*length],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_survives_growing() {
        let body: Vec<u8> = (0..500_000).map(|at| (at % 251) as u8).collect();
        for capacity in [0, 1000, MIN_MAPPED_BYTES, body.len()] {
            let mut buffer = Buffer::with_capacity(capacity);
            body.chunks(9999).for_each(|piece| buffer.push(piece));
            assert!(buffer.as_ref() == body, "from {capacity}");
        }
    }
}
