from detlib.cli import main

raise SystemExit(main())
