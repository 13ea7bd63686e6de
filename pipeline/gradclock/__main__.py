from gradclock.cli import main

raise SystemExit(main())
