from spilltop.cli import main

raise SystemExit(main())
