"""Plans and runs models under the additive schemes, which have no levels, layouts or noise to decide on."""
