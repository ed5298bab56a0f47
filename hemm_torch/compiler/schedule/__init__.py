"""The pass that emits the cipher IR, and the predictions of what that costs."""
