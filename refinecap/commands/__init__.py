"""One module per `refinecap` subcommand. Slow imports are deferred until the command runs."""
