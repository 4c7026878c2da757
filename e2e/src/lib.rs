//! Tests on a real cluster, and the image build.
