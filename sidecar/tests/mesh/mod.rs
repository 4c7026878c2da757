//! Several sidecars hold one limit.
