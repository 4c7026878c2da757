//! What the injector and the sidecar agree on about a pod.
